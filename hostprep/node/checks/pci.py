"""The PCI tree: where each GPU lies, and what stands between it and its neighbours."""

from hostprep.errors import UnsupportedError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Verdict
from hostprep.node.probe.hardware import cpus
from hostprep.node.probe.interconnect import Device, redirecting_bridges, topology
from hostprep.node.probe.system import system
from hostprep.protocol.snapshot import Snapshot
from hostprep.wording import counted, some_of


def _of_kind(snapshot: Snapshot, kind: str) -> list[Device]:
    return [device for device in snapshot[topology]["devices"] if device["kind"] == kind]


def layout(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """Each GPU's NUMA node is known. The evidence is a table of GPUs and their nearest adapters."""
    gpus, nics, nodes = _of_kind(snapshot, "gpu"), _of_kind(snapshot, "nic"), snapshot[cpus]["numa_nodes"]
    rows = [("GPU", "PCI", "NUMA", "nearest adapter")]
    rows += [
        (gpu["name"], gpu["address"], "?" if gpu["numa"] is None else str(gpu["numa"]), _nearest(gpu, nics))
        for gpu in gpus
    ]
    table = [f"{name:<7}{address:<14}{numa:<6}{nic}" for name, address, numa, nic in rows]
    if nodes > 1 and any(gpu["numa"] is None for gpu in gpus):
        remedy = "Turn NUMA on in the firmware, or have the provider show the virtual machine's topology."
        return Verdict("warn", "ranks cannot be pinned, since a GPU's NUMA node is unknown", table, remedy)
    summary = f"{counted(len(gpus), 'GPU')}, {counted(len(nics), 'adapter')}, {counted(nodes, 'NUMA node')}"
    return Verdict("pass", summary, table)


def _nearest(gpu: Device, nics: list[Device]) -> str:
    def closeness(nic: Device) -> tuple[int, bool]:
        return len(set(gpu["bridges"]) & set(nic["bridges"])), nic["numa"] == gpu["numa"]

    if not nics:
        return "none"
    shared, is_same_node = best = max(map(closeness, nics))
    way = "same switch" if shared else "through the CPU" if is_same_node else "across sockets"
    return f"{some_of([nic['name'] for nic in nics if closeness(nic) == best], 2)} ({way})"


def _several_on_bare_metal(snapshot: Snapshot) -> list[Device]:
    if len(gpus := _of_kind(snapshot, "gpu")) < 2:
        raise UnsupportedError("a lone GPU has no neighbour")
    if snapshot[topology]["is_virtual"]:
        raise UnsupportedError("a virtual machine needs it, and its host decides")
    return gpus


def acs(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """On bare metal, no PCIe switch sends traffic between GPUs and adapters through the CPU."""
    _several_on_bare_metal(snapshot)
    if bridges := snapshot[redirecting_bridges]:
        remedy = "Turn ACS off in the firmware, unless the node isolates virtual machines."
        summary = f"ACS slows peer traffic on {counted(len(bridges), 'switch port')}"
        return Verdict("warn", summary, [some_of(bridges, 12)], remedy)
    return Verdict("pass", "no switch redirects peer traffic")


def iommu(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """On bare metal, the IOMMU is off or passes the GPUs' traffic through."""
    gpus = _several_on_bare_metal(snapshot)
    if snapshot[system]["architecture"] != "x86_64":
        raise UnsupportedError("this platform relies on its IOMMU")
    translated = [f"{at['address']}: {at['iommu']}" for at in gpus if at["iommu"] not in (None, "identity")]
    if translated:
        remedy = "Add iommu=pt to the kernel's command line, and reboot."
        return Verdict("warn", "the IOMMU can slow or hang traffic between GPUs", translated, remedy)
    return Verdict("pass", "the IOMMU does not translate for the GPUs")
