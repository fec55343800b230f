"""The GPUs of any vendor, and who is on each."""

import os
import re
from contextlib import suppress
from functools import lru_cache

from hostprep.errors import UnreadableError
from hostprep.node.probe.hardware import of_this_host, pci_gpus
from hostprep.node.system.files import user_name
from hostprep.node.system.machine import Machine
from hostprep.node.top.amd import amd_samples
from hostprep.node.top.nvidia import NvmlSampler
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.protocol.top import GpuSample, GpuUser
from hostprep.wording import counted

_SAMPLER = NvmlSampler()


def gpu_samples(machine: Machine, patience: float) -> tuple[list[GpuSample], list[str]]:
    """With the problems: a GPU that is on the bus and cannot be read must not pass for none."""
    vendors, gpus, problems = _vendors_on_bus(machine), [], []
    try:
        gpus = _SAMPLER.sample(patience)
    except UnreadableError as error:
        if "nvidia" in vendors or "Library Not Found" not in error.message:
            problems.append(error.message)
    gpus = gpus or amd_samples(machine)
    for vendor in () if gpus or problems else {"nvidia", "amd"} & set(vendors):
        problems.append(f"{counted(vendors.count(vendor), 'GPU')} on the bus, and the driver lists none")
    for process in (process for gpu in gpus for process in gpu["processes"] or ()):
        _identify(machine, process)
    return gpus, problems


@lru_cache(maxsize=1)
def _vendors_on_bus(machine: Machine) -> list[str]:
    with suppress(UnreadableError):
        on_bus = of_this_host(pci_gpus.read(machine, ProbeRequest()))
        # A processor's own graphics are AMD's too, and a driver for compute need not list them.
        return [gpu["vendor"] for gpu in on_bus if gpu["vendor"] == "nvidia" or not gpu["has_display"]]
    return []


def _identify(machine: Machine, process: GpuUser) -> None:
    """A process of another container is not in this one's /proc."""
    folder = f"/proc/{process['pid']}"
    with suppress(OSError):
        process["user"] = user_name(os.stat(machine.path(folder)).st_uid)
        process["name"] = machine.text(f"{folder}/comm")
        if unit := re.search(r"hostprep-job@(.+?)\.service", machine.text(f"{folder}/cgroup") or ""):
            process["job"] = unit[1]
        else:
            process["job"] = _job_in_environment(machine, process["pid"], process["name"])


@lru_cache(maxsize=256)
def _job_in_environment(machine: Machine, pid: int, name: str | None) -> str | None:
    """In a container, or under `job run`. It is read once, since the read waits for the process's memory."""
    found = re.search(r"(?:^|\0)HOSTPREP_JOB=([^\0]+)", machine.text(f"/proc/{pid}/environ") or "")
    return found[1] if found else None
