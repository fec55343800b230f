"""The kernel that runs, the one that boots next, and what may be loaded into them."""

import os
import re
import time
from typing import TypedDict

from hostprep.node.system import dpkg
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest, section

_SECURE_BOOT = "SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
# After `mokutil --disable-validation`, the kernel takes Secure Boot for off.
_VALIDATION_OFF = "MokSBStateRT-605dab50-e046-4300-abb6-3dd810dd8b23"
_MODULES = {"nvidia": r"/nvidia(-current|-tesla)?(-open)?\.ko", "amdgpu": r"(updates|extra)/\S*amdgpu\.ko"}
_DKMS_KEYS = ("/var/lib/shim-signed/mok/MOK.der", "/var/lib/dkms/mok.pub")


class Kernels(TypedDict):
    running: str
    has_headers: bool  # the running one
    series: str | None  # what the linux-image metapackage that keeps it current is called, such as "virtual"
    flavour: str | None  # what its modules are called, such as "generic"
    newest: str | None
    newest_is_unbooted: bool  # it was installed since this boot
    newest_has: list[str]  # of "nvidia" and AMD's own "amdgpu"


@section
def kernels(machine: Machine, request: ProbeRequest) -> Kernels:
    running, versions = machine.text("/proc/sys/kernel/osrelease") or "", dpkg.database(machine).versions
    metas = [name for name in versions if re.fullmatch(r"linux-image-(?!\d|unsigned|extra).*(?<!-dbg)", name)]
    latest = max(metas, key=lambda name: dpkg.numbers(versions[name]), default="")
    series = latest.removeprefix("linux-image-")
    images = [path.removeprefix("/boot/vmlinuz-") for path in machine.glob("/boot/vmlinuz-*")]
    newest = max(images, key=dpkg.numbers, default=None)
    modules = machine.text(f"/lib/modules/{newest}/modules.dep") or ""
    return Kernels(
        running=running,
        has_headers=machine.exists(f"/lib/modules/{running}/build"),
        series=series or None,
        flavour=series.replace("virtual", "generic") or None,
        newest=newest,
        newest_is_unbooted=newest not in (None, running)
        and _is_since_boot(machine, f"/boot/vmlinuz-{newest}"),
        newest_has=[name for name, pattern in _MODULES.items() if re.search(pattern, modules)],
    )


def _is_since_boot(machine: Machine, path: str) -> bool:
    """From the start of process 1, which is a container's boot as well."""
    ticks = int((machine.text("/proc/1/stat") or "").rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return machine.path(path).stat().st_ctime > time.time() - age


@section
def refuses_own_modules(machine: Machine, request: ProbeRequest) -> bool:
    """Secure Boot is on, and the key that DKMS signs with is not enrolled."""
    if not _is_set(machine, _SECURE_BOOT) or _is_set(machine, _VALIDATION_OFF):
        return False
    keys = filter(machine.exists, _DKMS_KEYS) if machine.has("mokutil") else ()
    return not any("is already enrolled" in machine.run("mokutil", "--test-key", key).stdout for key in keys)


def _is_set(machine: Machine, efi_variable: str) -> bool:
    path = f"/sys/firmware/efi/efivars/{efi_variable}"
    return machine.exists(path) and machine.path(path).read_bytes()[-1:] == b"\x01"
