"""The file systems that hostprep mounts: their lines in fstab, and the mounts themselves."""

import os
from functools import partial

from hostprep.errors import HostprepError
from hostprep.node.system import files, fstab, nfs
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import FSTAB, first_data_in, mounts
from hostprep.node.writer.kinds import shared_mount
from hostprep.node.writer.kinds.base import Writable
from hostprep.protocol.changes import State

_TIMEOUT = 120


class FstabEntry(Writable):
    """Named by mount point. State: its whole line."""

    def read(self, machine: Machine, name: str) -> State:
        return fstab.line_for(machine, name)

    def write(self, machine: Machine, name: str, state: State) -> None:
        fstab.set_line(machine, name, state)

    def path(self, name: str) -> str:
        return FSTAB


class Mounted(Writable):
    """Named by mount point. State: "mounted", as its line in fstab or hostprep's unit says, or None."""

    def read(self, machine: Machine, name: str) -> State:
        return "mounted" if name in mounts(machine) else None

    def write(self, machine: Machine, name: str, state: State) -> None:
        unit = nfs.our_units(machine).get(name)
        if state is None and (unit or nfs.is_nfs(mounts(machine).get(name))):
            shared_mount.detach(machine, name)
            return
        if state is None:
            machine.output("umount", "--", name, timeout=_TIMEOUT)
            return
        if unit:
            shared_mount.stop_retrying(machine, unit)
        if name in mounts(machine):
            return
        try:
            _clear(machine, name)
            _mount(machine, name, unit)
        except (HostprepError, OSError):
            # systemd mounts it too, at any moment, if a unit has been waiting for it.
            if name not in mounts(machine):
                raise

    def path(self, name: str) -> str:
        return name


def _mount(machine: Machine, point: str, unit: nfs.MountUnit | None) -> None:
    if point in mounts(machine):
        return
    if unit:
        shared_mount.attach(machine, unit)
        return
    machine.output("mount", "--target", point, timeout=_TIMEOUT)
    # `nofail` makes mount succeed without its device.
    if point not in mounts(machine):
        raise HostprepError(f"{point} was not mounted, since its device is missing")


def _clear(machine: Machine, point: str) -> None:
    """Leave it empty and root's, so that nobody can write to the disk below while the volume is away."""
    if data := within(_TIMEOUT, point, partial(first_data_in, machine, point)):
        raise HostprepError(
            f"{point} holds data, such as {data}, so nothing was mounted over it",
            "Move that away, and apply again.",
        )
    access = files.Permissions.ours(0o755)
    if not machine.exists(point):
        files.write_folder(machine, point, access)
    # Once it is open, a volume that is mounted over it is out of reach.
    with files.open_folder(machine, point) as top:
        if point in mounts(machine):
            return
        files.grant(top, access)
        for _, folders, _, descriptor in os.fwalk(".", topdown=False, dir_fd=top):
            for folder in folders:
                os.rmdir(folder, dir_fd=descriptor)
