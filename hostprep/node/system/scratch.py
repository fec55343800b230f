"""The node's record of its scratch volume, which is written before the first disk is."""

import uuid
from typing import TypedDict, cast

from hostprep.node.system import store
from hostprep.node.system.block_devices import Identity
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.wording import size_text

VERSION = 1
# Among the options in fstab, which mount ignores. It marks the line through every new format.
MARK = "x-hostprep"


class _Consent(TypedDict, total=False):
    overwrites: list[str]  # the ids of its disks that the plan knew not to be blank


class Volume(_Consent):
    uuid: str
    filesystem: str
    disks: list[Identity]


class Record(TypedDict):
    volume: Volume
    is_finished: bool  # from then on it may hold data


def load(machine: Machine) -> Record | None:
    return cast("Record | None", store.load(machine, paths.SCRATCH, VERSION))


def save(machine: Machine, volume: Volume, is_finished: bool) -> None:
    store.save(machine, paths.SCRATCH, VERSION, dict(Record(volume=volume, is_finished=is_finished)), 0o644)


def is_array(volume: Volume) -> bool:
    return len(volume["disks"]) > 1


def uuid_on_disks(volume: Volume) -> str:
    """That of the signature on each of its disks."""
    return str(uuid.uuid5(uuid.UUID(volume["uuid"]), "array")) if is_array(volume) else volume["uuid"]


def device_link(volume: Volume) -> str:
    return f"/dev/disk/by-uuid/{volume['uuid']}"


def disk_text(disk: Identity) -> str:
    serial = f"serial {disk['serial']}" if disk["serial"] else "no serial number"
    return ", ".join(filter(None, [disk["model"], serial, size_text(disk["size"])]))
