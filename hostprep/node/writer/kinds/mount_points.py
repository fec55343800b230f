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
        _clear(machine, name)
        if unit:
            shared_mount.attach(machine, unit)
            return
        machine.output("mount", "--target", name, timeout=_TIMEOUT)
        # `nofail` makes mount succeed without its device.
        if name not in mounts(machine):
            raise HostprepError(f"{name} was not mounted, since its device is missing")

    def path(self, name: str) -> str:
        return name


def _clear(machine: Machine, point: str) -> None:
    """Leave it empty and root's, so that nobody can write to the disk below while the volume is away."""
    if data := within(_TIMEOUT, point, partial(first_data_in, machine, point)):
        raise HostprepError(
            f"{point} holds data, such as {data}, so nothing was mounted over it",
            "Move that away, and apply again.",
        )
    files.write_folder(machine, point, files.Permissions.ours(0o755))
    for _, folders, _, descriptor in os.fwalk(machine.path(point), topdown=False):
        for folder in folders:
            os.rmdir(folder, dir_fd=descriptor)
