"""Whether the volumes under a job's folders are mounted and answer."""

import errno
import os
import shlex
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from hostprep.errors import HostprepError
from hostprep.node.system import nfs
from hostprep.node.system.declared_mounts import DeclaredMount, declared_mounts
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import holding, mounts, unescape

SILENT_SECONDS = 10.0
_MOST_LINKS = 40
# Any other error is about the path, or about this user's rights.
_BROKEN = (errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ENODEV, errno.EHOSTDOWN, errno.ETIMEDOUT)
_ASK_DOCTOR = "Run `hostprep doctor`, and look in `sudo dmesg`."
_BLANK = (
    "If a cloud has handed the disks back blank, run `hostprep apply --format` and then "
    "`hostprep job start`. Otherwise attach the disk."
)


@dataclass(frozen=True)
class Outage:
    point: str
    folder: str  # the first of the job's that needs it
    reason: str
    remedy: str
    is_unmounted: bool = False  # so whatever is written there lands on the disk below


class VolumeCheck:
    """One look at the folders, in a thread of its own: a call on a dead server's mount does not return."""

    def __init__(
        self,
        machine: Machine,
        folders: Iterable[str],
        seen: Mapping[str, DeclaredMount] | None = None,
        own: Iterable[str] = (),
        with_noauto: bool = False,
    ) -> None:
        """`seen` are the mounts of earlier looks, which are missed even if nothing declares them.

        `own` are folders that root has made for the job, and that an emptied volume lacks.
        """
        self._machine, self._folders, self._own = machine, list(folders), list(own)
        self.seen = dict(seen or {})
        declared = declared_mounts(machine).items()
        self._wanted = self.seen | {point: it for point, it in declared if with_noauto or not it.is_by_hand}
        self.table = mounts(machine)
        self._folder = self._touching = "/"
        self._outage: Outage | None = None
        self._progress: object = None
        self._silence = 0.0
        self.began = self._asked = time.monotonic()
        self._thread = threading.Thread(target=self._look, daemon=True)
        self._thread.start()

    def has_ended(self, patience: float = 0) -> bool:
        self._thread.join(patience)
        return not self._thread.is_alive()

    def outage(self) -> Outage | None:
        """As far as it has got. Ask a few times a second."""
        if self.has_ended():
            return self._outage
        mount, now = holding(self.table, self._touching), time.monotonic()
        if mount is None:
            return None
        point = mount["path"]
        # The look may be queued behind the writes of a checkpoint.
        progress = (self._folder, self._touching, _server_bytes(self._machine, point))
        # Time in which this process itself did not run says nothing of the volume.
        self._silence = self._silence + min(now - self._asked, 1) if progress == self._progress else 0
        self._progress, self._asked = progress, now
        if self._silence < SILENT_SECONDS:
            return None
        declared = self._wanted.get(point) or DeclaredMount(mount["source"], mount["fstype"])
        if server := self._server_of(declared):
            reason = f"the NFS server {server} does not answer for {point}"
            return Outage(point, self._folder, reason, "Bring that server back, or start its NFS service.")
        return Outage(point, self._folder, f"{point} ({declared.source}) does not answer", _ASK_DOCTOR)

    def wait(self) -> Outage | None:
        while not (self.has_ended(0.2) or self.outage()):
            pass
        return self.outage()

    def _look(self) -> None:
        for folder in self._folders:
            self._folder = folder
            self._outage = self._follow(folder, set())
            if self._outage:
                return
        for folder in self._own:
            self._folder, self._touching, path = folder, folder, self._machine.path(folder)
            nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
            if nearest != path and not os.access(nearest, os.W_OK):
                reason = f"its folder {folder} is gone, as after a volume has come back empty"
                remedy = "`hostprep job start JOBFILE` puts the job's files back."
                self._outage = Outage(folder, folder, reason, remedy)
                return

    def _follow(self, path: str, visited: set[str]) -> Outage | None:
        """Name by name, so that a link's own volume counts too, and a call that hangs has a known place."""
        remaining, at, links = list(PurePosixPath(path).parts[1:]), "/", 0
        while remaining and links < _MOST_LINKS:
            parent, at = at, os.path.normpath(os.path.join(at, remaining.pop(0)))
            self._touching = at
            if at not in self.table and (target := self._link_target(at)):
                if at in self._wanted:  # mount follows it too
                    self._wanted.setdefault(os.path.normpath(os.path.join(parent, target)), self._wanted[at])
                remaining[:0] = PurePosixPath(parent, target).parts[1:]
                at, links = "/", links + 1
            elif (at in self._wanted or at in self.table) and at not in visited:
                visited.add(at)
                if outage := self._outage_at(at, visited):
                    return outage
        return None

    def _link_target(self, path: str) -> str | None:
        with suppress(OSError):
            return os.readlink(self._machine.path(path))
        return None

    def _outage_at(self, point: str, visited: set[str]) -> Outage | None:
        declared = self._wanted.get(point)
        if declared and declared.is_bind and (below := self._follow(declared.source, visited)):
            return below
        self._touching, error = point, None
        try:
            # NFS never answers this from its cache, and an automount is made for it.
            os.statvfs(self._machine.path(point))
            os.stat(self._machine.path(point))
        except OSError as raised:
            error = raised if raised.errno in _BROKEN else None
        mount = self.table.get(point)
        if mount is None or mount["fstype"] == "autofs":
            mount = mounts(self._machine).get(point)
        if mount is None or mount["fstype"] == "autofs":
            if declared is None:
                return None
            return Outage(point, self._folder, *self._why_unmounted(point, declared), is_unmounted=True)
        declared = self.seen[point] = declared or DeclaredMount(mount["source"], mount["fstype"])
        return Outage(point, self._folder, *self._why_broken(point, declared, error)) if error else None

    def _why_unmounted(self, point: str, declared: DeclaredMount) -> tuple[str, str]:
        mount = f"`sudo systemctl start {shlex.quote(point)}`"
        if server := self._server_of(declared):
            remedy = f"If that server is down, bring it back. Otherwise run {mount}."
            return f"{point} is not mounted from the NFS server {server}", remedy
        if declared.device and not self._machine.exists(declared.device):
            return f"{point} is not mounted, since its disk {declared.source} is missing", _BLANK
        return f"{point} is not mounted from {declared.source}", f"Run {mount}."

    def _why_broken(self, point: str, declared: DeclaredMount, error: OSError) -> tuple[str, str]:
        if server := self._server_of(declared):
            state = "stale" if error.errno == errno.ESTALE else f"failing ({error.strerror})"
            remedy = "Have it export the folder again. Then run `hostprep apply`, or mount it anew."
            return f"{point} from the NFS server {server} is {state}", remedy
        return f"{point} ({declared.source}) is failing ({error.strerror})", _ASK_DOCTOR

    def _server_of(self, declared: DeclaredMount) -> str | None:
        """With the name that /etc/hosts has for an address."""
        rows = (line.partition("#")[0].split() for line in self._machine.lines("/etc/hosts"))
        named = (f"{row[1]} ({row[0]})" for row in rows if len(row) > 1 and row[0] == declared.server)
        return next(named, declared.server)


def _server_bytes(machine: Machine, point: str) -> list[str]:
    """What an NFS mount has read from its server and written to it."""
    is_its = False
    for words in map(str.split, machine.lines("/proc/self/mountstats")):
        if words[:1] == ["device"]:
            is_its = list(map(unescape, words[4:5])) == [point]
        elif is_its and words[:1] == ["bytes:"]:
            return words[5:7]
    return []


def is_shared(machine: Machine, folder: str) -> bool:
    """Whether it lies on NFS, or in what hostprep exports from here. It does not touch the folder."""
    with suppress(PermissionError):
        exports = nfs.exports_in(machine.text(nfs.EXPORTS) or "")
        if any(PurePosixPath(folder).is_relative_to(export) for export in exports):
            return True
    return nfs.is_nfs(holding(mounts(machine), folder))


def require_volumes(machine: Machine, folders: Iterable[str]) -> None:
    """For a command that would otherwise hang, or take an empty mount point for an empty folder."""
    if outage := VolumeCheck(machine, folders).wait():
        raise HostprepError(outage.reason, outage.remedy)
