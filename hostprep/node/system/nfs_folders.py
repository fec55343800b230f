"""Folders on NFS, where root may be nobody, and where several nodes make the same one at once."""

import os
import pwd
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from hostprep.errors import HostprepError, UnreadableError
from hostprep.node.system import files, nfs
from hostprep.node.system.deadline import HungError, within
from hostprep.node.system.machine import Machine, describe
from hostprep.node.system.mounts import holding, mounts

T = TypeVar("T")
_DEADLINE = 120  # longer than the grace period of a server that has just started
_TRIES = 3


def is_on_nfs(machine: Machine, path: str) -> bool:
    """From the mount table alone, so that a dead server cannot hold it up."""
    return path.startswith("/") and nfs.is_nfs(holding(mounts(machine), path))


def is_shared(machine: Machine, path: str) -> bool:
    """On a client, or in what this host exports for hostprep."""
    served = nfs.exports_in(machine.text(nfs.EXPORTS) or "")
    return is_on_nfs(machine, path) or any(path.startswith(f"{point}/") for point in served)


def _as_user(uid: int, gid: int, call: Callable[[], T]) -> T:
    """For a child process only."""
    if uid != os.geteuid():
        with suppress(KeyError):
            os.initgroups(pwd.getpwuid(uid).pw_name, gid)
        os.setgid(gid)
        os.setuid(uid)
    return call()


def may_write(machine: Machine, folder: str, user: str) -> bool:
    """The server's word on it. Only root can ask for another user."""
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        return True
    ask = partial(os.access, machine.path(folder), os.W_OK | os.X_OK)
    return os.geteuid() != 0 or within(
        _DEADLINE, folder, partial(_as_user, account.pw_uid, account.pw_gid, ask)
    )


def write_folder(machine: Machine, path: str, access: files.Permissions) -> None:
    """As its owner if the server lets that user, else as root."""
    if access.uid and _done_by_owner(path, access, partial(_make, machine, path, access)):
        return
    for tries_left in reversed(range(_TRIES)):
        try:
            files.write_folder(machine, path, access)
        except OSError as error:  # another node may have taken the draft away
            if not tries_left:
                raise HostprepError(
                    f"the NFS server lets neither root nor its owner make a folder: {describe(error)}",
                    f"Make it on the server, for uid {access.uid} and gid {access.gid}.",
                ) from None
        else:
            return


def remove_folder_if_empty(machine: Machine, path: str) -> None:
    access = files.folder_access(machine, path)
    if access and not _done_by_owner(path, access, partial(os.rmdir, machine.path(path))):
        with suppress(PermissionError):
            files.remove_folder_if_empty(machine, path)


def _done_by_owner(path: str, access: files.Permissions, act: Callable[[], None]) -> bool:
    try:
        within(_DEADLINE, path, partial(_as_user, access.uid, access.gid, act))
    except HungError:
        raise
    except UnreadableError:
        return False
    return True


def _make(machine: Machine, path: str, access: files.Permissions) -> None:
    os.umask(0)
    with suppress(FileExistsError):
        os.mkdir(machine.path(path), access.mode)
    if files.Permissions.of(os.stat(machine.path(path))) != access:
        os.chown(machine.path(path), access.uid, access.gid)
        os.chmod(machine.path(path), access.mode)
