"""The scratch volume, and the disks that could become one."""

import os
from functools import partial
from typing import TypedDict

from hostprep.node.system import fstab, scratch
from hostprep.node.system.block_devices import BlockDisk, inspected, whole_disks
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import first_data_in, mounts, unescape
from hostprep.protocol.snapshot import ProbeRequest, section

_DEADLINE = 20.0


class ScratchState(TypedDict):
    record: scratch.Record | None
    is_present: bool
    listed_at: str | None  # the mount point of hostprep's line in fstab
    mounted_at: list[str]
    is_broken: bool  # a running array has lost a disk


@section
def scratch_volume(machine: Machine, request: ProbeRequest) -> ScratchState:
    record = scratch.load(machine)
    link = machine.path(scratch.device_link(record["volume"])) if record else None
    name = link.resolve().name if link and link.exists() else None
    number = machine.text(f"/sys/block/{name}/dev") if name else None
    marked = [row for row in fstab.rows(machine) if len(row) > 3 and scratch.MARK in row[3].split(",")]
    members = [f"/sys/block/{name}/slaves/{each}" for each in machine.names(f"/sys/block/{name}/slaves")]
    return ScratchState(
        record=record,
        is_present=name is not None,
        listed_at=next((unescape(row[1]) for row in marked if row[0].startswith("UUID=")), None),
        mounted_at=[point for point, mount in mounts(machine).items() if mount["device"] == number],
        is_broken=machine.text(f"/sys/block/{name}/md/array_state") == "broken"
        or not all(map(machine.exists, members)),
    )


def answers_to(disk: BlockDisk, name: str) -> bool:
    return name in (disk["name"], f"/dev/{disk['name']}", disk["identity"]["serial"], *disk["links"])


@section
def block_disks(machine: Machine, request: ProbeRequest) -> list[BlockDisk]:
    """Only disks that could be formatted are read, so that no other is woken up or waited for."""
    state = scratch_volume.read(machine, request)
    record = state["record"]
    members = (
        record["volume"]["disks"] if record and not (record["is_finished"] and state["mounted_at"]) else []
    )

    def is_of_interest(disk: BlockDisk) -> bool:
        is_named = any(answers_to(disk, name) for name in request.names("disk"))
        return disk["identity"] in members or (not disk["use"] and (disk["is_local_nvme"] or is_named))

    return [inspected(machine, disk) if is_of_interest(disk) else disk for disk in whole_disks(machine)]


class MountPoint(TypedDict):
    real_path: str
    data: str | None  # something that a mount there would hide


@section
def scratch_points(machine: Machine, request: ProbeRequest) -> dict[str, MountPoint]:
    """Of those where nothing is mounted."""
    points = [point for point in request.names("scratch_point") if point not in mounts(machine)]
    return {point: within(_DEADLINE, point, partial(_look_at, machine, point)) for point in points}


def _look_at(machine: Machine, point: str) -> MountPoint:
    real = os.path.relpath(os.path.realpath(machine.path(point)), os.path.realpath(machine.root))
    return MountPoint(real_path=f"/{real}", data=first_data_in(machine, point))
