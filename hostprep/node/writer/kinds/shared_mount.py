"""Mounting and unmounting the shared folder, in ways that a dead server cannot hold up."""

import os
from contextlib import suppress

from hostprep.errors import HostprepError
from hostprep.node.system import nfs
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import Mount, mounts
from hostprep.node.writer.kinds import units
from hostprep.protocol import paths

_UNMOUNT_TIMEOUT = 15
# A client tries a server that was away only once a minute.
_RECOVERY_SECONDS = 90


def attach(machine: Machine, unit: nfs.MountUnit) -> None:
    try:
        units.start(machine, unit.name, "start")
    except HostprepError as error:
        if not unit.source.startswith("/"):
            machine.run("systemctl", "start", "--no-block", "--", nfs.RETRY)
        said = error.message.partition("\n")[2]
        raise HostprepError(
            f"{unit.source} could not be mounted at {unit.point}:\n{said}", error.remedy
        ) from None


def stop_retrying(machine: Machine, unit: nfs.MountUnit) -> None:
    """So that the folder is not mounted while its mount point is being cleared."""
    machine.run("systemctl", "stop", "--", nfs.RETRY, unit.name, timeout=120)


def detach(machine: Machine, point: str) -> None:
    """Programs keep the files that they have open there."""
    # The mount is gone at once. umount may then wait to take leave of a dead server, and is killed.
    with suppress(HostprepError):
        options = ("--lazy", "--no-canonicalize", "--internal-only")
        machine.run("umount", *options, "--", point, timeout=_UNMOUNT_TIMEOUT)
    if point in mounts(machine):
        raise HostprepError(f"{point} could not be unmounted", f"See `findmnt {point}` on the host.")


def renew(machine: Machine) -> None:
    """Mount again what is stale or no longer what its unit says. The next look shows whether that worked."""
    if not machine.exists(f"{paths.UNITS}/{nfs.RETRY}"):
        machine.run("systemctl", "stop", "--", nfs.RETRY)
        # A mount that had failed stays listed so after its unit has gone.
        listed = machine.run("systemctl", "list-units", "--failed", "--type=mount", "--plain", "--no-legend")
        for row in map(str.split, listed.stdout.splitlines()):
            if row[1:2] == ["not-found"]:
                machine.run("systemctl", "reset-failed", "--", row[0])
    for unit in nfs.our_units(machine).values():
        mount = mounts(machine).get(unit.point)
        if mount and _is_outdated(machine, unit, mount):
            detach(machine, unit.point)
            # systemd may not have noticed yet, and would then skip the start.
            machine.run("systemctl", "stop", "--", unit.name, timeout=120)
            with suppress(HostprepError):
                attach(machine, unit)


def _is_outdated(machine: Machine, unit: nfs.MountUnit, mount: Mount) -> bool:
    if unit.source.startswith("/"):
        source, point = machine.path(unit.source), machine.path(unit.point)
        return nfs.is_nfs(mount) or (source.exists() and not os.path.samefile(source, point))
    if not nfs.is_from(mount, unit.source):
        return True
    fault = nfs.fault_of(machine, unit.point, _RECOVERY_SECONDS)
    return fault is not None and fault["is_stale"]


def export(machine: Machine) -> None:
    """exportfs also fails over other people's lines, so the next look judges it."""
    if machine.is_active(nfs.SERVER):
        machine.run("exportfs", "-r", timeout=120)
        machine.run("exportfs", "-f", timeout=120)


def restart_server(machine: Machine) -> None:
    if machine.is_active(nfs.SERVER):
        units.start(machine, nfs.SERVER, "restart")
