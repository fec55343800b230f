"""The checks that a job on GPUs must pass before each launch."""

from typing import Any

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Findings
from hostprep.node.checks.registry import run_checks
from hostprep.node.probe.amd_health import amd_health
from hostprep.node.probe.apt_sources import installed
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.gpu_health import gpu_health
from hostprep.node.probe.hardware import has_nvswitch, nvidia_module, pci_gpus
from hostprep.node.probe.nvml import nvml
from hostprep.node.probe.stack import stack
from hostprep.node.probe.system import system
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.snapshot import ProbeRequest, Snapshot, SnapshotSection

# Those that would crash the job. One that only slows it is no reason to leave the GPUs idle.
PREFLIGHT_CHECKS = (
    *("gpu.driver", "gpu.count", "gpu.responds", "gpu.recovery", "gpu.ecc", "gpu.memory", "gpu.fabric"),
    *("amd.ras", "stack.fabric"),
)
_READ: list[SnapshotSection[Any]] = [
    *(system, pci_gpus, nvidia_module, has_nvswitch, installed),
    *(nvml, gpu_health, amd_health, stack),
]


def health(machine: Machine, spec: JobSpec) -> Findings:
    """Only what fails: where a check cannot look, the launch itself will show."""
    snapshot = take_snapshot(machine, ProbeRequest(), _READ)
    mute = _narrow(snapshot, spec.gpus)
    findings = run_checks(
        snapshot, CheckPolicy(**spec.site), [name for name in PREFLIGHT_CHECKS if not name.startswith(mute)]
    )
    return {name: finding for name, finding in findings.items() if finding.status == "fail"}


def _narrow(snapshot: Snapshot, taken: list[str]) -> tuple[str, ...]:
    """Leaves only the job's own GPUs in the snapshot. Returns the checks that speak of others."""
    seen = snapshot.sections[gpu_health.name].get("value")
    if not seen:
        return ("gpu.", "stack.") if "value" in snapshot.sections[amd_health.name] else ()
    if not all(map(str.isdecimal, taken)):
        return ("gpu.count",)
    others = tuple(f"GPU {card['index']}:" for card in seen["cards"] if str(card["index"]) not in taken)
    seen["cards"] = [card for card in seen["cards"] if str(card["index"]) in taken]
    seen["complaints"] = [told for told in seen["complaints"] if not told.startswith(others)]
    has_all = len(seen["cards"]) == len(taken) and not seen["complaints"]
    return ("gpu.count",) if has_all else ()
