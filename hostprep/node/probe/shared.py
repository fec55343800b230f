"""The shared folder and the NFS around it. A server that is dead costs each reading its deadline at most."""

import os
import socket
from functools import partial
from typing import NamedTuple, TypedDict

from hostprep.errors import UnreadableError
from hostprep.node.probe.storage import DEADLINE
from hostprep.node.system import fstab, nfs
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import first_data_in, mounts
from hostprep.node.writer import applied
from hostprep.protocol.snapshot import ProbeRequest, section

# The kinds of a probe request's keys that name the folder, and its server or its source.
FOLDER, ORIGIN = "shared", "shared_origin"
# A large folder of folders takes a while to be found empty.
_SEARCH_DEADLINE = 30.0


class Wanted(NamedTuple):
    mount: str
    origin: str


def last_applied(record: applied.Applied | None) -> Wanted | None:
    """A record holds only what differs from the defaults."""
    storage = record["config"].get("storage", {}) if record else {}
    if not (storage.get("enabled", True) and (shared := storage.get("shared"))):
        return None
    return Wanted(shared.get("mount", "/shared"), shared.get("server") or shared["source"])


def _wanted(machine: Machine, request: ProbeRequest) -> Wanted | None:
    if points := request.names(FOLDER):
        return Wanted(points[0], request.names(ORIGIN)[0])
    return last_applied(applied.load(machine))


class SharedFolder(TypedDict):
    mount: str
    origin: str  # the server's inventory name, or the source
    unit_source: str | None  # what hostprep's unit mounts there
    fault: nfs.Fault | None  # of what is mounted there
    real_path: str
    data: str | None  # a file that a mount would hide


@section
def shared_folder(machine: Machine, request: ProbeRequest) -> SharedFolder | None:
    if not (wanted := _wanted(machine, request)):
        return None
    point, unit = wanted.mount, nfs.our_units(machine).get(wanted.mount)
    fault, real_path, data = None, point, None
    if point in mounts(machine):
        fault = nfs.fault_of(machine, point, DEADLINE)
    else:
        real_path, data = within(_SEARCH_DEADLINE, point, partial(_unmounted, machine, point))
    source = unit.source if unit else None
    return SharedFolder(
        mount=point, origin=wanted.origin, unit_source=source, fault=fault, real_path=real_path, data=data
    )


def _unmounted(machine: Machine, point: str) -> tuple[str, str | None]:
    real_path = "/" + os.path.relpath(os.path.realpath(machine.path(point)), os.path.realpath(machine.root))
    try:
        return real_path, first_data_in(machine, point)
    except (PermissionError, NotADirectoryError):
        return real_path, point


@section
def nfs_unreached(machine: Machine, request: ProbeRequest) -> dict[str, str]:
    """Why the server's port does not answer, by its address."""
    if not (wanted := _wanted(machine, request)):
        return {}
    last = applied.load(machine)
    if ":/" in wanted.origin:
        address = nfs.host_of(wanted.origin)
    elif last and wanted.origin in last["peers"] and wanted.origin != last["name"]:
        address = last["peers"][wanted.origin]["address"]
    else:
        return {}
    try:
        # A name server can be silent too.
        within(DEADLINE, "it", lambda: socket.create_connection((address, nfs.PORT)).close())
    except UnreadableError as error:
        return {address: error.message}
    return {}


class NfsUse(TypedDict):
    is_serving: bool
    exported: dict[str, list[str]]
    their_exports: dict[str, str]
    may_mount_v3: bool  # which needs rpcbind and rpc.statd


@section
def nfs_use(machine: Machine, request: ProbeRequest) -> NfsUse | None:
    if not (_wanted(machine, request) or machine.exists(nfs.LOADED)):
        return None
    listed = [row for row in fstab.rows(machine) if row[2:3] == ["nfs"]]
    return NfsUse(
        is_serving=machine.has_systemd and machine.is_active(nfs.SERVER),
        exported=nfs.exported(machine),
        their_exports=nfs.their_exports(machine),
        may_mount_v3=any(mount["fstype"] == "nfs" for mount in mounts(machine).values())
        or any("vers=4" not in "".join(row[3:4]) for row in listed)
        or machine.exists("/etc/auto.master"),
    )


class TakenIds(TypedDict):
    uids: list[int]
    gids: list[int]
    namesakes: dict[str, int]  # the groups that are named like the requested users


@section
def taken_ids(machine: Machine, request: ProbeRequest) -> TakenIds:
    users, groups = _ids_in(machine, "/etc/passwd"), _ids_in(machine, "/etc/group")
    namesakes = {name: groups[name] for name in request.names("user") if name in groups}
    return TakenIds(uids=sorted(users.values()), gids=sorted(groups.values()), namesakes=namesakes)


def _ids_in(machine: Machine, path: str) -> dict[str, int]:
    """From the file, since listing a directory service can take minutes."""
    rows = [line.split(":") for line in machine.lines(path)]
    return {row[0]: int(row[2]) for row in rows if len(row) > 2 and row[2].isdigit()}
