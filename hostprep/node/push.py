"""The node's end of `hostprep push`. It works in the folder with the training user's rights alone."""

import os
import pwd
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypedDict

from hostprep.errors import HostprepError
from hostprep.node.jobs.volumes import require_volumes
from hostprep.node.system import files
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import ENVIRONMENT, Machine
from hostprep.node.system.mounts import holding, is_own_disk, mounts
from hostprep.node.system.users import become

PARTIAL = ".hostprep-partial"
_MARK = ".hostprep-push-"
_TRANSFER_VARIABLE = "HOSTPREP_PUSH"
_DEADLINE_SECONDS = 600
_ABANDONED_SECONDS = 3600
_RECEIVER_END_SECONDS = 10


class Room(TypedDict):
    free: int | None  # None where the file system does not say
    free_files: int | None
    partial: int  # what earlier pushes have left of files that are not whole


class Survey(TypedDict):
    rooms: dict[str, Room]  # of each file system, by the first of the inner folders on it
    volumes: dict[str, str]  # the inner folders where another file system begins, with its key in `rooms`
    has_exact_times: bool
    is_own_disk: bool
    marks: list[str]  # those of the marks asked for that are there


def survey(
    machine: Machine, user: str, folder: str, transfer: str, mark: str, marks: list[str], inner: list[str]
) -> Survey:
    """Make the folder, and leave `mark` in it. Hosts that see each other's marks share it.

    `inner` are the folders that the push will need in it. `transfer` is the same for every push of one
    source to this folder.
    """
    account = _account(user)
    if not machine.has("rsync"):
        raise HostprepError("rsync is not installed", "`hostprep apply` installs it.")
    require_volumes(machine, [folder])
    _end_receivers(transfer)
    top = machine.path(folder)
    if not within(_DEADLINE_SECONDS, folder, lambda: _make_as(account, top)):
        _make_as_root(machine, account, folder)

    def look() -> Survey:
        become(account)
        _sweep(top)
        (own := top / f"{_MARK}{mark}").touch()
        os.utime(own, ns=(exact := time.time_ns() | 1, exact))
        rooms, volumes = _rooms(top, inner)
        return Survey(
            rooms=rooms,
            volumes=volumes,
            has_exact_times=own.stat().st_mtime_ns == exact,
            is_own_disk=is_own_disk(holding(mounts(machine), os.path.realpath(top))),
            marks=[other for other in marks if (top / f"{_MARK}{other}").exists()],
        )

    return within(_DEADLINE_SECONDS, folder, look)


def _rooms(top: Path, inner: list[str]) -> tuple[dict[str, Room], dict[str, str]]:
    """A mount or a link may put any of the folders on another disk."""
    rooms, volumes, first_on = dict[str, Room](), dict[str, str](), dict[int, str]()
    for name in inner:
        _require_folder(path := top / name, top)
        if not path.exists():
            continue
        device = path.stat().st_dev
        if (first := first_on.setdefault(device, name)) == name:
            usage = os.statvfs(path)
            free = usage.f_bavail * usage.f_frsize if usage.f_blocks else None
            rooms[name] = Room(free=free, free_files=usage.f_favail if usage.f_files else None, partial=0)
        if path != top and device != path.parent.stat().st_dev:
            volumes[name] = first
        with suppress(FileNotFoundError, PermissionError):
            rooms[first]["partial"] += sum(entry.stat().st_size for entry in os.scandir(path / PARTIAL))
    return rooms, volumes


def _require_folder(path: Path, top: Path) -> None:
    """Through a link such as `latest`, files would replace those of the folder that it leads to."""
    is_inner_link = path != top and path.is_symlink() and path.resolve().is_relative_to(top.resolve())
    if is_inner_link or (os.path.lexists(path) and not path.is_dir()):
        kind = "link" if path.is_symlink() else "file"
        raise HostprepError(
            f"{path} is a {kind} here and a folder in the source, and push deletes nothing",
            "Remove or rename it on the host.",
        )


def unmark(machine: Machine, user: str, folder: str, mark: str) -> None:
    def remove() -> None:
        become(_account(user))
        (machine.path(folder) / f"{_MARK}{mark}").unlink(missing_ok=True)

    within(_DEADLINE_SECONDS, folder, remove)


def receive(user: str, folder: str, announce: Callable[[], None], argv: list[str], transfer: str) -> NoReturn:
    """Become rsync's server."""
    become(_account(user))
    os.chdir(folder)
    program = shutil.which("rsync", path=ENVIRONMENT["PATH"]) or "rsync"
    for ignored in (signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    announce()
    os.execve(program, ["rsync", *argv], ENVIRONMENT | {_TRANSFER_VARIABLE: transfer})


def _account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(user)
    except KeyError:
        raise HostprepError(f"there is no user {user}", "`hostprep apply` makes the training user.") from None


def _make_as(account: pwd.struct_passwd, folder: Path) -> bool:
    become(account)
    with suppress(PermissionError):
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK | os.X_OK)
    return False


def _make_as_root(machine: Machine, account: pwd.struct_passwd, folder: str) -> None:
    """Only what is new becomes the user's."""
    if os.geteuid() != 0 or files.folder_access(machine, folder) is not None:
        remedy = "Give it to that user, or name another folder."
        raise HostprepError(f"{account.pw_name} may not write to {folder}", remedy)
    for path in (*files.missing_parents(machine, folder), folder):
        files.write_folder(machine, path, files.Permissions(0o755, account.pw_uid, account.pw_gid))


def _sweep(folder: Path) -> None:
    for mark in folder.glob(f"{_MARK}*"):
        with suppress(FileNotFoundError):
            if time.time() - mark.stat().st_mtime > _ABANDONED_SECONDS:
                mark.unlink()


def _end_receivers(transfer: str) -> None:
    """One that has lost its link has yet to notice, and only as it ends does it put its file by."""

    def receivers() -> list[int]:
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "comm").read_bytes() == b"rsync\n" and (
                    f"{_TRANSFER_VARIABLE}={transfer}".encode() in (process / "environ").read_bytes()
                ):
                    found.append(int(process.name))
        return found

    for pid in receivers():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _RECEIVER_END_SECONDS
    while receivers() and time.monotonic() < deadline:
        time.sleep(0.1)
