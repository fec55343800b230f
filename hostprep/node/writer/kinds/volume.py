"""Formats the scratch volume. Each step looks at the disks first, so a run may be cut short anywhere."""

from typing import cast

from hostprep.errors import HostprepError
from hostprep.node.system import block_devices, scratch
from hostprep.node.system.block_devices import (
    BlockDisk,
    has_signature,
    has_unknown_bytes,
    inspected,
    obstacle,
)
from hostprep.node.system.machine import Machine
from hostprep.node.system.scratch import Volume
from hostprep.node.writer.kinds.base import Writable
from hostprep.protocol.changes import State

UNFINISHED = "unfinished"
_TIMEOUT = 480
_AGAIN = "Nothing more was written. `hostprep plan` shows what is there now."


class ScratchVolume(Writable):
    """State: a `Volume` that is finished and present, UNFINISHED, or None."""

    def read(self, machine: Machine, name: str) -> State:
        record = scratch.load(machine)
        if record and not record["is_finished"]:
            return UNFINISHED
        return record["volume"] if record and machine.exists(scratch.device_link(record["volume"])) else None

    def write(self, machine: Machine, name: str, state: State) -> None:
        if not isinstance(state, dict):
            raise HostprepError("hostprep never erases a volume")
        volume = cast(Volume, state)
        record = scratch.load(machine)
        is_known = record is not None and record["volume"]["uuid"] == volume["uuid"]
        disks = _checked_disks(machine, volume, is_known)
        if record and is_known and record["is_finished"]:
            device = _assemble(machine, volume, disks) if scratch.is_array(volume) else disks[0]["name"]
        else:
            scratch.save(machine, volume, is_finished=False)
            device = _format(machine, volume, disks)
            scratch.save(machine, volume, is_finished=True)
        machine.output("udevadm", "trigger", "--settle", f"/dev/{device}", timeout=_TIMEOUT)
        if not machine.exists(scratch.device_link(volume)):
            raise HostprepError(
                f"{device} does not show the scratch volume's file system",
                "If it has been erased on purpose, also wipe the disks under it, and apply with --format.",
            )


def _checked_disks(machine: Machine, volume: Volume, is_known: bool) -> list[BlockDisk]:
    """By what the plan knew them by, since their names may have changed with a reboot."""
    # udev may still be assembling what an interrupted run has left.
    machine.run("udevadm", "settle", timeout=_TIMEOUT)
    present, disks = block_devices.whole_disks(machine), []
    for wanted in volume["disks"]:
        matches = [disk for disk in present if disk["identity"] == wanted]
        if len(matches) != 1:
            raise HostprepError(f"the disk {scratch.disk_text(wanted)} is not there as planned", _AGAIN)
        disk = inspected(machine, matches[0])
        if reason := obstacle(disk, scratch.uuid_on_disks(volume) if is_known else ""):
            raise HostprepError(f"{disk['name']} was not formatted: {reason}", _AGAIN)
        may_overwrite = wanted["id"] in volume.get("overwrites", ())
        if has_unknown_bytes(disk, scratch.uuid_on_disks(volume)) and not may_overwrite:
            raise HostprepError(f"{disk['name']} was not formatted: it is no longer blank", _AGAIN)
        disks.append(disk)
    return disks


def _format(machine: Machine, volume: Volume, disks: list[BlockDisk]) -> str:
    was_begun = all(has_signature(disk, scratch.uuid_on_disks(volume)) for disk in disks)
    device = disks[0]["name"]
    if scratch.is_array(volume):
        device = (_assemble if was_begun else _create)(machine, volume, disks)
    if not (was_begun and _has_been_used(machine, volume, device)):
        path = str(machine.path(f"/dev/{device}"))
        # Discarding a large RAID 0 can take hours, and fstrim.timer does it later.
        if volume["filesystem"] == "xfs":
            command = ["mkfs.xfs", "-f", "-K", "-m", f"uuid={volume['uuid']}"]
        else:
            command = ["mkfs.ext4", "-F", "-m", "0", "-E", "nodiscard", "-U", volume["uuid"]]
        machine.output(*command, "-q", "-L", "hostprep", path, timeout=_TIMEOUT)
        machine.output("sync", path, timeout=_TIMEOUT)
    return device


def _has_been_used(machine: Machine, volume: Volume, device: str) -> bool:
    """Someone may have finished an interrupted format by hand, and put files there."""
    signatures = block_devices.content_of(machine, device)["signatures"]
    if foreign := [each["type"] for each in signatures if each["uuid"] != volume["uuid"]]:
        remedy = f"If nothing on it is needed, run `sudo wipefs --all /dev/{device}` there, and apply again."
        raise HostprepError(f"{device} was not formatted: it has the signature of {foreign[0]}", remedy)
    if use := block_devices.use_of(machine, device) or block_devices.holder_of(machine, device):
        raise HostprepError(f"{device} was not formatted: {use}", "End that use, and apply again.")
    if not signatures:
        return False
    # In a namespace of its own, so that the mount ends with the command. One that is half made fails.
    script = 'mount -o ro "$1" /mnt || exit 0; ls -A /mnt'
    listed = machine.output(
        "unshare", "--mount", "sh", "-c", script, "sh", f"/dev/{device}", timeout=_TIMEOUT
    )
    has_files = bool(set(listed.splitlines()) - {"lost+found"})
    if has_files and (found := signatures[0]["type"]) != volume["filesystem"]:
        reason = f"{device} was not formatted: it holds files, on {found}"
        raise HostprepError(reason, f"Set storage.scratch.filesystem to {found}.")
    return has_files


def _array_name(volume: Volume) -> str:
    return f"/dev/md/hostprep-{volume['uuid'][:8]}"


def _arrays_of(machine: Machine, disks: list[BlockDisk]) -> list[str]:
    return sorted({name for disk in disks for name in machine.names(f"/sys/block/{disk['name']}/holders")})


def _stop_arrays(machine: Machine, disks: list[BlockDisk]) -> None:
    for array in _arrays_of(machine, disks):
        machine.output("mdadm", "--stop", f"/dev/{array}", timeout=_TIMEOUT)


def _create(machine: Machine, volume: Volume, disks: list[BlockDisk]) -> str:
    _stop_arrays(machine, disks)
    machine.output(
        *("mdadm", "--create", _array_name(volume), "--run", "--level=0", "--metadata=1.2"),
        # Clouds rename hosts, and an array of another host is assembled only with reservations.
        "--homehost=any",
        f"--uuid={scratch.uuid_on_disks(volume)}",
        f"--raid-devices={len(disks)}",
        *(f"/dev/{disk['name']}" for disk in disks),
        timeout=_TIMEOUT,
    )
    return _arrays_of(machine, disks)[0]


def _assemble(machine: Machine, volume: Volume, disks: list[BlockDisk]) -> str:
    arrays = _arrays_of(machine, disks)
    if not arrays or machine.text(f"/sys/block/{arrays[0]}/md/array_state") in ("inactive", "clear"):
        _stop_arrays(machine, disks)
        members = [f"/dev/{disk['name']}" for disk in disks]
        machine.output("mdadm", "--assemble", _array_name(volume), *members, timeout=_TIMEOUT)
    return _arrays_of(machine, disks)[0]
