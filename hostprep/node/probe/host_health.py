"""The host's memory, limits, clock and NVMe disks."""

import ctypes
import fcntl
import os
import re
import resource
import struct
from functools import partial
from typing import TypedDict

from hostprep.errors import NeedsRootError, UnreadableError, UnsupportedError
from hostprep.node.jobs import status as jobs
from hostprep.node.probe.storage import DEADLINE
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine, describe
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.snapshot import ProbeRequest, section

_TIME_ERROR = 5
_NVME_ADMIN_COMMAND, _GET_LOG_PAGE, _HEALTH_PAGE, _HEALTH_PAGE_SIZE = 0xC0484E41, 0x02, 0x02, 512


class HostMemory(TypedDict):
    total: int
    available: int
    swapped: int


@section
def memory(machine: Machine, request: ProbeRequest) -> HostMemory:
    sizes = re.findall(r"(\w+): +(\d+)", machine.text("/proc/meminfo") or "")
    told = {name: int(size) * 1024 for name, size in sizes}
    if "MemAvailable" not in told:
        raise UnreadableError("/proc/meminfo is not there")
    swapped = told.get("SwapTotal", 0) - told.get("SwapFree", 0)
    return HostMemory(total=told["MemTotal"], available=told["MemAvailable"], swapped=swapped)


@section
def shared_memory(machine: Machine, request: ProbeRequest) -> list[int]:
    """The size of /dev/shm, and what is free of it."""
    usage = os.statvfs(machine.path("/dev/shm"))
    return [usage.f_blocks * usage.f_frsize, usage.f_bavail * usage.f_frsize]


class Limit(TypedDict):
    memlock: int | None  # None for no limit
    open_files: int | None


@section
def limits(machine: Machine, request: ProbeRequest) -> dict[str, Limit]:
    """Of each job's unit. Without any job: the most that a login of this user or a limits file allows."""
    found = {}
    for name in jobs.statuses(machine) if machine.has_systemd else ():
        told = machine.unit_properties(JobPaths(name).unit, "LimitMEMLOCKSoft", "LimitNOFILESoft")
        memlock, files = (told.get(f"Limit{kind}Soft", "") for kind in ("MEMLOCK", "NOFILE"))
        found[f"job {name}"] = Limit(memlock=_bound(memlock), open_files=_bound(files))
    if found:
        return found
    paths = ["/etc/security/limits.conf", *machine.glob("/etc/security/limits.d/*.conf")]
    lines = (line for path in paths for line in machine.lines(path))
    is_lifted = any(re.match(r"\s*[^#\s]+\s+\S+\s+memlock\s+(unl|inf|-1)", line) for line in lines)
    memlock, files = (
        str(resource.getrlimit(n)[1]) for n in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)
    )
    return {"a login": Limit(memlock=None if is_lifted else _bound(memlock), open_files=_bound(files))}


def _bound(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


@section
def clock_is_kept(machine: Machine, request: ProbeRequest) -> bool:
    """As the kernel has it from whichever daemon keeps the time. With no mode set, adjtimex only reads."""
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))
    if state < 0:
        raise UnreadableError("the kernel does not say whether its clock is kept")
    return bool(state != _TIME_ERROR)


class Wear(TypedDict, total=False):
    critical: int  # the controller's warning bits
    spare: int  # in percent, as are the next two
    least_spare: int
    used: int
    media_errors: int
    error: str


@section
def nvme_wear(machine: Machine, request: ProbeRequest) -> dict[str, Wear]:
    names = [name for name in machine.names("/sys/class/nvme") if machine.exists(f"/dev/{name}")]
    if not names:
        where = " within reach" if machine.exists("/sys/class/nvme/nvme0") else ""
        raise UnsupportedError(f"there is no NVMe controller{where}")
    if os.geteuid() != 0:
        raise NeedsRootError("only root can read the disks' health logs")
    found = {}
    for name in names:
        try:
            found[name] = within(DEADLINE, name, partial(_wear, machine, name))
        except UnreadableError as error:
            found[name] = Wear(error=describe(error))
    return found


def _wear(machine: Machine, name: str) -> Wear:
    """Straight from the controller, since a bare node has neither nvme-cli nor smartctl."""
    page = ctypes.create_string_buffer(_HEALTH_PAGE_SIZE)
    request = _HEALTH_PAGE | (_HEALTH_PAGE_SIZE // 4 - 1) << 16
    command = struct.pack(
        "=B3xI16xQ4xII28x", _GET_LOG_PAGE, 0xFFFFFFFF, ctypes.addressof(page), len(page), request
    )
    with open(machine.path(f"/dev/{name}"), "rb", buffering=0) as device:
        if status := fcntl.ioctl(device, _NVME_ADMIN_COMMAND, bytearray(command)):
            raise UnreadableError(f"it does not give its health log (status {status:#x})")
    critical, spare, least_spare, used = struct.unpack_from("B2xBBB", page.raw)
    errors = int.from_bytes(page.raw[160:176], "little")
    return Wear(critical=critical, spare=spare, least_spare=least_spare, used=used, media_errors=errors)
