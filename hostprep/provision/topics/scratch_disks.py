"""Which disks a new scratch volume takes."""

from collections.abc import Iterator

from hostprep.config.storage import Scratch
from hostprep.errors import UnreadableError
from hostprep.node.probe.scratch import answers_to, block_disks
from hostprep.node.probe.storage import lifetimes_in
from hostprep.node.system.block_devices import BlockDisk, obstacle
from hostprep.node.system.scratch import Volume, disk_text
from hostprep.provision.host import Host
from hostprep.provision.resources import CannotError, Note

_NAME_IT = "If nothing on it is needed, list the disks in storage.scratch.disks."


def named(disk: BlockDisk) -> str:
    return f"{disk['name']} ({disk_text(disk['identity'])})"


def is_empty(disk: BlockDisk) -> bool:
    return disk["content"] is not None and disk["content"]["is_zeroed"] and not obstacle(disk)


def is_listed(disk: BlockDisk, wanted: Scratch) -> bool:
    return any(answers_to(disk, name) for name in wanted.disks)


def require_read(disks: list[BlockDisk]) -> None:
    if unread := [disk for disk in disks if disk["error"]]:
        raise UnreadableError(f"{named(unread[0])} cannot be read: {unread[0]['error']}")


def choose(host: Host, wanted: Scratch) -> tuple[list[BlockDisk], list[Note]]:
    """The disks, and why each other NVMe disk that nothing uses is left alone."""
    present = host.snapshot[block_disks]
    if wanted.disks:
        listed = [disk for name in wanted.disks for disk in _listed(present, name)]
        return _distinct(present, [disk for disk in present if disk in listed]), []
    chosen, notes = [], []
    for disk in (disk for disk in present if disk["is_local_nvme"]):
        if reason := obstacle(disk):
            notes.append(Note("held", named(disk), f"{reason}, so it is left alone"))
        elif is_empty(disk):
            chosen.append(disk)
        else:
            # Nor have raw data, plain dm-crypt, or a file system with a damaged superblock.
            reason = "it has no signature but is not blank, so it is left alone"
            notes.append(Note("held", named(disk), reason, _NAME_IT))
    erased = lifetimes_in(host.snapshot).found["disks"]
    if local := [disk for disk in chosen if disk["name"] in erased]:
        reason = "it outlasts a stop, which erases the others, so it is left alone"
        notes += [Note("held", named(disk), reason, _NAME_IT) for disk in chosen if disk not in local]
        chosen = local
    return _distinct(present, chosen), notes


def _listed(present: list[BlockDisk], name: str) -> list[BlockDisk]:
    found = [disk for disk in present if answers_to(disk, name)]
    if not found:
        raise CannotError(f"this host has no whole disk {name}", f"It has {', '.join(map(named, present))}.")
    if len(found) > 1:
        raise CannotError(f"{name} is the serial number of several disks", "Name them by /dev/disk/by-id.")
    require_read(found)
    if reason := obstacle(found[0]):
        remedy = "hostprep formats only empty disks. Take it out of storage.scratch.disks."
        raise CannotError(f"{named(found[0])} is not formatted: {reason}", remedy)
    return found


def _distinct(present: list[BlockDisk], chosen: list[BlockDisk]) -> list[BlockDisk]:
    for disk in chosen:
        if twins := [each for each in present if each is not disk and each["identity"] == disk["identity"]]:
            reason = f"{disk['name']} and {twins[0]['name']} have one id, and may be two paths to one disk"
            raise CannotError(reason, "Make the volume by hand.")
    return chosen


def not_added(host: Host, wanted: Scratch, volume: Volume) -> Iterator[Note]:
    """What the configuration asks for beyond the volume that is there."""
    if wanted.filesystem != volume["filesystem"]:
        reason = f"it stays {volume['filesystem']}, since a volume is never formatted again"
        yield Note("held", wanted.mount, reason)
    for disk in filter(is_empty, host.snapshot[block_disks]):
        if is_listed(disk, wanted) if wanted.disks else disk["is_local_nvme"]:
            yield Note("held", named(disk), "it is empty, but a volume that exists is not grown")
