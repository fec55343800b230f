"""The shared folder on a node: its mount unit, whether it answers, and what the host exports."""

import errno
import os
import re
from functools import partial
from typing import NamedTuple, TypedDict

from hostprep.errors import UnreadableError
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import Mount, unescape
from hostprep.protocol import paths

PORT = 2049
SERVER = "nfs-server.service"
RETRY = "hostprep-shared.service"
EXPORTS = "/etc/exports.d/hostprep.exports"
LOADED = "/var/lib/nfs/etab"
# By this line a mount unit is known as hostprep's.
DESCRIPTION = "Description=hostprep's shared folder"


def is_nfs(mount: Mount | None) -> bool:
    return mount is not None and mount["fstype"] in ("nfs", "nfs4")


def host_of(source: str) -> str:
    return source.partition(":/")[0].strip("[]")


def is_from(mount: Mount, source: str) -> bool:
    """The kernel may show a source without its spare slashes."""
    return os.path.normpath(mount["source"]) == os.path.normpath(source)


class MountUnit(NamedTuple):
    name: str
    source: str  # an export, or the folder of a bind mount
    point: str


def unit_in(path: str, text: str) -> MountUnit | None:
    lines = text.splitlines()
    keys = dict(line.replace("%%", "%").split("=", 1) for line in lines if "=" in line)
    if DESCRIPTION not in lines or not {"What", "Where"} <= keys.keys():
        return None
    return MountUnit(os.path.basename(path), keys["What"], keys["Where"])


def our_units(machine: Machine) -> dict[str, MountUnit]:
    """By mount point."""
    readable = [
        path for path in machine.glob(f"{paths.UNITS}/*.mount") if os.access(machine.path(path), os.R_OK)
    ]
    return {unit.point: unit for path in readable if (unit := unit_in(path, machine.text(path) or ""))}


class Fault(TypedDict):
    message: str
    is_stale: bool  # only a new mount helps


def fault_of(machine: Machine, point: str, seconds: float) -> Fault | None:
    try:
        return within(seconds, point, partial(_ask, machine, point))
    except UnreadableError as error:
        return Fault(message=error.message, is_stale=False)


def _ask(machine: Machine, point: str) -> Fault | None:
    try:
        os.statvfs(machine.path(point))  # never answered from the client's cache
    except OSError as error:
        return Fault(message=f"{point}: {error.strerror}", is_stale=error.errno == errno.ESTALE)
    return None


def exported(machine: Machine) -> dict[str, list[str]]:
    """The clients of each folder, as exportfs has last loaded them."""
    clients: dict[str, list[str]] = {}
    for line in machine.lines(LOADED):
        path, _, rest = line.partition("\t")
        clients.setdefault(unescape(path), []).append(rest.partition("(")[0])
    return clients


def exports_in(table: str) -> dict[str, str]:
    """The clients and options of each folder."""
    found: dict[str, str] = {}
    lines = re.findall(r'^[ \t]*(?:"(/[^"]*)"|(/\S*))([^#\n]*)', table.replace("\\\n", " "), re.MULTILINE)
    for quoted, bare, rest in lines:
        path = os.path.normpath(unescape(quoted or bare))
        found[path] = " ".join([*found.get(path, "").split(), *rest.split()])
    return found


def their_exports(machine: Machine) -> dict[str, str]:
    tables = [path for path in ("/etc/exports", *machine.glob("/etc/exports.d/*.exports")) if path != EXPORTS]
    return exports_in("\n".join(machine.text(path) or "" for path in tables))
