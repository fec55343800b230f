"""Every check by its id, and running them."""

from collections.abc import Iterable

from hostprep.errors import UnreadableError, UnsupportedError
from hostprep.node.checks import (
    amd,
    dcgm,
    disks,
    gpus,
    host,
    kernel_faults,
    listings,
    nvidia,
    nvidia_links,
    pci,
    rdma,
    scratch,
    security_fixes,
    services,
    shared,
    stack,
)
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import NONSENSE, Check, Findings, Silenced, Verdict, could_not_look
from hostprep.protocol.snapshot import NotReadError, Snapshot

# The ids are part of doctor's output, and stay.
CHECKS: dict[str, Check] = {
    "gpu.driver": gpus.driver,
    "gpu.count": gpus.count,
    "gpu.responds": nvidia.responds,
    "gpu.recovery": nvidia.recovery,
    "gpu.ecc": nvidia.ecc,
    "gpu.memory": nvidia.spares,
    "gpu.slowdown": nvidia.slowdown,
    "gpu.temperature": nvidia.temperature,
    "gpu.pcie": nvidia_links.pcie,
    "gpu.nvlink": nvidia_links.nvlink,
    "gpu.fabric": nvidia_links.fabric,
    "gpu.bar": nvidia.bar,
    "gpu.persistence": nvidia.persistence,
    "gpu.leftovers": nvidia.leftovers,
    "amd.count": amd.count,
    "amd.ras": amd.ras,
    "amd.temperature": amd.temperature,
    "amd.links": amd.links,
    "stack.versions": stack.versions,
    "stack.next_boot": stack.next_boot,
    "stack.secure_boot": stack.secure_boot,
    "stack.security_fixes": security_fixes.waiting,
    "stack.fabric": stack.fabric_manager,
    "stack.containers": stack.containers,
    "stack.gds": stack.gds,
    "stack.torch": stack.torch,
    "kernel.xid": kernel_faults.xid,
    "kernel.driver": kernel_faults.driver,
    "kernel.sxid": kernel_faults.sxid,
    "kernel.amdgpu": kernel_faults.amdgpu,
    "kernel.host": kernel_faults.host,
    "kernel.oom": kernel_faults.oom,
    "kernel.disks": kernel_faults.disks,
    "kernel.pcie": kernel_faults.pcie,
    "kernel.iommu": kernel_faults.iommu,
    "kernel.network": kernel_faults.network,
    "kernel.unknown": kernel_faults.unknown,
    "rdma.state": rdma.state,
    "rdma.rate": rdma.rate,
    "rdma.errors": rdma.errors,
    "nccl.devices": rdma.nccl_devices,
    "host.topology": pci.layout,
    "host.acs": pci.acs,
    "host.iommu": pci.iommu,
    "host.shm": host.shm,
    "host.limits": host.process_limits,
    "host.swap": host.swap,
    "host.clock": host.clock,
    "host.firewall": host.firewall,
    "disk.space": disks.free_space,
    "disk.nvme": disks.wear,
    "disk.scratch": scratch.is_mounted,
    "disk.shared": shared.is_working,
    "disk.checkpoints": disks.checkpoints,
    "units.failed": services.no_failed_units,
    "jobs.failed": services.no_failed_jobs,
}
# Of what only other tools' outputs hold.
FILE_CHECKS: dict[str, Check] = {
    "gpu.bus": listings.bus,
    "gpu.listed": listings.listed,
    "gpu.nvlink_errors": nvidia_links.nvlink_errors,
    "amd.responds": amd.responds,
    "amd.slowdown": amd.slowdown,
    "dcgm.diag": dcgm.diag,
    "dcgm.health": dcgm.health,
}
# Besides the sections, the probe must read these for them.
STATES = ["firewall:ufw", "firewall:published-ports"]


def run_checks(
    snapshot: Snapshot, policy: CheckPolicy, only: Iterable[str] | None = None, is_partial: bool = False
) -> Findings:
    """Of a partial snapshot, such as one command's output, only what it speaks of is judged."""
    findings, checks = {}, CHECKS | FILE_CHECKS if is_partial else CHECKS
    for name in checks if only is None else only:
        try:
            findings[name] = checks[name](snapshot, policy)
        except UnsupportedError as error:
            findings[name] = Verdict("skip", error.message)
        except (UnreadableError, *NONSENSE) as error:
            if not (is_partial and isinstance(error, NotReadError)):
                findings[name] = could_not_look(error)
    return silenced(findings, policy)


def silenced(findings: Findings, policy: CheckPolicy) -> Findings:
    """They show as skipped, and still say what was found."""
    return findings | {
        name: Silenced("skip", f"silenced ({found.status}: {found.summary})", found.evidence, found.remedy)
        for name, found in findings.items()
        if policy.silences(name) and found.status not in ("pass", "skip")
    }
