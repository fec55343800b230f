"""The mount table."""

import os
import re
from typing import TypedDict

from hostprep.node.system.machine import Machine

FSTAB = "/etc/fstab"
_LOCAL_FILE_SYSTEMS = ("ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "tmpfs")


class Mount(TypedDict):
    path: str
    source: str
    device: str  # major:minor
    fstype: str
    options: list[str]


def unescape(field: str) -> str:
    """fstab and mountinfo write a space as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def mounts(machine: Machine) -> dict[str, Mount]:
    """By mount point; of several on one point, the one on top."""
    table: dict[str, Mount] = {}
    for line in machine.lines("/proc/self/mountinfo"):
        ours, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        path, source, options = unescape(ours[4]), unescape(filesystem[1]), ours[5].split(",")
        table[path] = Mount(path=path, source=source, device=ours[2], fstype=filesystem[0], options=options)
    return table


def holding(table: dict[str, Mount], path: str) -> Mount | None:
    above = [point for point in table if point == "/" or f"{path}/".startswith(f"{point}/")]
    return table[max(above, key=len)] if above else None


def is_own_disk(mount: Mount | None) -> bool:
    return mount is not None and mount["fstype"] in _LOCAL_FILE_SYSTEMS


def first_data_in(machine: Machine, folder: str) -> str | None:
    """Something under `folder` that a mount there would hide. Empty folders are nothing."""
    if mounted := [point for point in mounts(machine) if point.startswith(f"{folder}/")]:
        return mounted[0]
    unread = [folder] if machine.exists(folder) else []
    while unread:
        current = unread.pop()
        with os.scandir(machine.path(current)) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    return f"{current}/{entry.name}"
                unread.append(f"{current}/{entry.name}")
    return None
