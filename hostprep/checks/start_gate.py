"""The checks that a job on GPUs must pass before each launch."""

from hostprep.checks import run_checks
from hostprep.node.gate import Obstacle
from hostprep.node.machine import Machine
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.hardware import nvidia_module, pci_gpus
from hostprep.node.probe.nvml import nvml
from hostprep.node.probe.system import system
from hostprep.node.snapshot import Request

GATING = ("gpu.driver", "gpu.count")


def health(machine: Machine) -> list[Obstacle]:
    """Only what fails: where a check cannot look, the launch itself will show."""
    findings = run_checks(take_snapshot(machine, Request(), [system, pci_gpus, nvidia_module, nvml]))
    failed = [(name, findings[name]) for name in GATING if findings[name].status == "fail"]
    return [Obstacle(name, verdict.summary, verdict.remedy) for name, verdict in failed]
