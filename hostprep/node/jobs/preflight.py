"""What must hold before each launch. The checks of the node's health are doctor's."""

import os
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hostprep.atomic import free_bytes
from hostprep.errors import UnreadableError
from hostprep.node.checks.launch_health import health
from hostprep.node.probe import nvml
from hostprep.node.probe.hardware import pci_gpus
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine, describe
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.wording import counted, size_text

# The runtime sees to the disk space for a checkpoint; this is for what a launch itself writes.
_LEAST_FREE = 2**20
_LOOK_SECONDS = 30

OWN_CHECKS = {
    "job.gpus": "The job's GPUs are there.",
    "job.space": "Its folders answer, and their disks are not full.",
    "job.port": "The port where its ranks meet is free.",
}


@dataclass(frozen=True)
class Obstacle:
    check: str
    summary: str
    remedy: str
    cause: str = "unhealthy"


def obstacles(spec: JobSpec, machine: Machine, last_cause: str) -> list[Obstacle]:
    if "all" in spec.ignore_checks:
        return []
    found = []
    if spec.gpus:
        found += [Obstacle(name, each.summary, each.remedy) for name, each in health(machine, spec).items()]
        found += _missing_gpus(spec, machine)
    found += [*_full_disks(spec, last_cause), *_taken_port(spec)]
    return [each for each in found if each.check not in spec.ignore_checks]


def _missing_gpus(spec: JobSpec, machine: Machine) -> Iterator[Obstacle]:
    """A GPU that is off the bus as well is missed by no other check."""
    needed = max(len(spec.gpus), *(int(name) + 1 for name in spec.gpus if name.isdecimal()), 0)
    try:
        on_bus = pci_gpus.read(machine, ProbeRequest())
        present = len(nvml.reading(machine)["gpus"]) or sum(gpu["driver"] == "amdgpu" for gpu in on_bus)
    except UnreadableError as error:
        yield Obstacle("job.gpus", f"the GPUs cannot be counted: {error.message}", "Run `hostprep doctor`.")
        return
    if present < needed and not any(name.startswith("MIG-") for name in spec.gpus):
        summary = f"the job needs {counted(needed, 'GPU')}, and the node shows {present}"
        yield Obstacle("job.gpus", summary, "Reboot. `hostprep job restart` goes on with fewer.", "gpu-lost")


def _full_disks(spec: JobSpec, last_cause: str) -> Iterator[Obstacle]:
    folders = [spec.output_dir, spec.state_dir]
    if last_cause == "disk-full":
        cache = (dict(os.environ) | spec.env).get("HF_HOME") or os.path.expanduser("~/.cache")
        folders += [spec.workdir, cache, tempfile.gettempdir()]
    for folder in folders:
        try:
            free = within(_LOOK_SECONDS, folder, partial(_free_at, Path(folder)))
        except UnreadableError as error:
            yield Obstacle("job.space", describe(error), "Check that its volume is mounted and answers.")
            return
        if free is not None and free < _LEAST_FREE:
            summary = f"the disk of {folder} is full ({size_text(free)} free)"
            yield Obstacle("job.space", summary, "Free some space.", "disk-full")
            return


def _free_at(folder: Path) -> int | None:
    return free_bytes(next(path for path in (folder, *folder.parents) if os.path.exists(path)))


def _taken_port(spec: JobSpec) -> Iterator[Obstacle]:
    if spec.rank == 0 and (port := spec.env.get("MASTER_PORT", "")).isdecimal():
        try:
            socket.create_server(("", int(port))).close()
        except (OSError, OverflowError) as error:
            remedy = "End what holds it (`ss -ltnp`), or give the job another `port`."
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
            yield Obstacle("job.port", f"port {port} cannot be used: {reason}", remedy, "port-in-use")
