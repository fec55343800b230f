"""Whole disks: which they are, and whether anything uses them or is stored on them."""

import errno
import os
import re
from contextlib import suppress
from functools import partial
from typing import TypedDict

from hostprep.errors import UnreadableError
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine, describe
from hostprep.node.system.mounts import FSTAB, mounts

_DEADLINE = 20.0
_END_BYTES, _SAMPLES, _SAMPLE_BYTES = 4 << 20, 128, 64 << 10


class Identity(TypedDict):
    """What stays when the kernel numbers the disks anew."""

    id: str
    model: str
    serial: str
    size: int


class Signature(TypedDict):
    type: str
    uuid: str


class Content(TypedDict):
    signatures: list[Signature]
    is_zeroed: bool  # at both ends, and in samples between them


class BlockDisk(TypedDict):
    name: str
    identity: Identity
    links: list[str]  # its other paths under /dev
    is_local_nvme: bool
    use: str | None  # why it is not free, whatever it holds
    content: Content | None  # None if it was not or could not be read
    error: str | None


def whole_disks(machine: Machine) -> list[BlockDisk]:
    """From sysfs alone. `inspected` reads a disk."""
    links: dict[str, list[str]] = {}
    for link in machine.glob("/dev/disk/by-id/*") + machine.glob("/dev/disk/by-path/*"):
        links.setdefault(_name_of(machine, link), []).append(link)
    return [
        BlockDisk(
            name=name,
            identity=_identity(machine, name),
            links=links.get(name, []),
            is_local_nvme=_is_local_nvme(machine, name),
            use=use_of(machine, name),
            content=None,
            error=None,
        )
        for name in machine.names("/sys/block")
        # A path of a multipath disk is hidden, and RAID, loop and mapped devices have no hardware.
        if machine.exists(f"/sys/block/{name}/device") and _attribute(machine, name, "hidden") != "1"
    ]


def inspected(machine: Machine, disk: BlockDisk) -> BlockDisk:
    found = disk.copy()
    try:
        found["content"] = content_of(machine, disk["name"])
        found["use"] = disk["use"] or holder_of(machine, disk["name"])
    except (UnreadableError, OSError) as error:
        found["content"], found["error"] = None, describe(error)
    return found


def obstacle(disk: BlockDisk, own_uuid: str = "") -> str | None:
    """Why it must not be formatted. A signature with `own_uuid` is that of an unfinished format."""
    if disk["content"] is None:
        return disk["use"] or f"it cannot be read ({disk['error']})"
    signatures = disk["content"]["signatures"]
    if foreign := [each["type"] for each in signatures if not own_uuid or each["uuid"] != own_uuid]:
        return f"it has the signature of {foreign[0]}"
    # The unfinished array holds its members.
    return None if signatures and (disk["use"] or "").startswith("it is part of md") else disk["use"]


def has_signature(disk: BlockDisk, uuid: str) -> bool:
    return any(each["uuid"] == uuid for each in (disk["content"]["signatures"] if disk["content"] else ()))


def has_unknown_bytes(disk: BlockDisk, own_uuid: str) -> bool:
    return not (has_signature(disk, own_uuid) or (disk["content"] and disk["content"]["is_zeroed"]))


def _attribute(machine: Machine, name: str, *candidates: str) -> str:
    for candidate in candidates:
        # Drivers answer with an error for what the hardware does not report.
        with suppress(OSError):
            if value := machine.text(f"/sys/block/{name}/{candidate}"):
                return value
    return ""


def _identity(machine: Machine, name: str) -> Identity:
    serial = _attribute(machine, name, "device/serial", "serial")
    # GCP's local SSDs are namespaces of one controller, with one serial number.
    unique = [_attribute(machine, name, "wwid", "device/wwid"), serial, _attribute(machine, name, "nsid")]
    return Identity(
        id=" ".join(filter(None, unique)) or name,
        model=_attribute(machine, name, "device/model"),
        serial=serial,
        size=int(_attribute(machine, name, "size") or 0) * 512,
    )


def _is_local_nvme(machine: Machine, name: str) -> bool:
    """Over a fabric, an empty disk may be another machine's too."""
    folder = f"/sys/block/{name}/device"
    transports = machine.glob(f"{folder}/transport") or machine.glob(f"{folder}/nvme*/transport")
    return bool(re.fullmatch(r"nvme\d+n\d+", name)) and {machine.text(path) for path in transports} == {
        "pcie"
    }


def _name_of(machine: Machine, path: str) -> str:
    return os.path.basename(os.path.realpath(machine.path(path)))


def use_of(machine: Machine, name: str) -> str | None:
    folder = f"/sys/block/{name}"
    if machine.glob(f"{folder}/*/partition"):
        return "it has partitions"
    if holders := machine.names(f"{folder}/holders"):
        return f"it is part of {holders[0]}"
    number = _attribute(machine, name, "dev")
    for point, mount in mounts(machine).items():
        if mount["device"] == number or mount["source"] == f"/dev/{name}":
            return f"it is mounted at {point}"
    for table, column in (("/proc/swaps", 0), (FSTAB, 0), ("/etc/crypttab", 1)):
        rows = [line.split() for line in machine.lines(table) if not line.lstrip().startswith("#")]
        paths = [row[column] for row in rows if len(row) > column and row[column].startswith("/dev/")]
        if any(_name_of(machine, path) == name for path in paths):
            return f"{table} names it"
    if _attribute(machine, name, "ro") == "1":
        return "it is read-only"
    if _attribute(machine, name, "queue/zoned") not in ("", "none"):
        return "it is a zoned disk"
    return "it has no capacity" if _attribute(machine, name, "size") == "0" else None


def holder_of(machine: Machine, name: str) -> str | None:
    """Uses that sysfs does not show: a mount in another namespace, a pool, or a guest's raw disk."""
    device = str(machine.path(f"/dev/{name}"))
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno == errno.EBUSY:
            return "something holds it exclusively"
        raise
    for pid in filter(str.isdecimal, machine.names("/proc")):
        if _writes_to(machine, pid, device):
            return f"process {pid} has it open for writing"
    return None


def _writes_to(machine: Machine, pid: str, device: str) -> bool:
    """Readers do not count, since udev and monitors come and go."""
    with suppress(OSError):
        for entry in machine.path(f"/proc/{pid}/fd").iterdir():
            # Such a link has the mode with which its file was opened.
            with suppress(OSError):
                if os.readlink(entry) == device and entry.lstat().st_mode & 0o200:
                    return True
    return False


def content_of(machine: Machine, name: str) -> Content:
    return within(_DEADLINE, name, partial(_content, machine, str(machine.path(f"/dev/{name}"))))


def _content(machine: Machine, device: str) -> Content:
    # First, because wipefs takes a read error for the absence of a signature.
    with open(device, "rb") as disk:
        size = disk.seek(0, os.SEEK_END)
        spans = [(0, _END_BYTES), (max(0, size - _END_BYTES), _END_BYTES)]
        spans += [(size * index // _SAMPLES, _SAMPLE_BYTES) for index in range(_SAMPLES)]
        samples = [os.pread(disk.fileno(), length, start) for start, length in spans]
    if any(
        len(data) < min(length, size - start) for data, (start, length) in zip(samples, spans, strict=True)
    ):
        raise UnreadableError("a read was cut short")
    listed = machine.output("wipefs", "--no-act", "--noheadings", "--output=TYPE,UUID", device)
    rows = [line.strip().partition(" ") for line in listed.splitlines()]
    return Content(
        signatures=[Signature(type=kind, uuid=uuid.strip()) for kind, _, uuid in rows],
        is_zeroed=all(data == bytes(len(data)) for data in samples),
    )
