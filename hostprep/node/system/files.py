"""Reading and replacing files as root without being led astray or leaving half of one.

Paths are walked one descriptor at a time. A symbolic link is followed only if root owns both it and its
folder, so a link planted by the training user cannot redirect a read or a write.
"""

import errno
import grp
import os
import pwd
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from hostprep.errors import HostprepError
from hostprep.node.system.machine import Machine

_MOST_LINKS, _MOST_RACES = 40, 20
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW if hasattr(os, "O_PATH") else os.O_DIRECTORY


@dataclass(frozen=True)
class Permissions:
    mode: int
    uid: int
    gid: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Permissions":
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)

    @classmethod
    def ours(cls, mode: int) -> "Permissions":
        return cls(mode, os.geteuid(), os.getegid())


@dataclass(frozen=True)
class File:
    data: bytes
    access: Permissions

    @classmethod
    def ours(cls, data: bytes, mode: int = 0o644) -> "File":
        return cls(data, Permissions.ours(mode))

    @property
    def text(self) -> str:
        return self.data.decode("utf-8", "surrogateescape")

    def with_text(self, text: str) -> "File":
        return replace(self, data=encode(text))


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def read(machine: Machine, path: str) -> File | None:
    try:
        with _entry(machine, path) as (folder, name):
            # O_NONBLOCK: opening a planted FIFO would otherwise wait for ever.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except FileNotFoundError:
        return None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise HostprepError(f"{path} is not a regular file", "Move it aside.")
    with open(descriptor, "rb") as stream:
        return File(stream.read(), Permissions.of(status))


def write(machine: Machine, path: str, file: File, validate: Callable[[str], None] | None = None) -> None:
    """Replace the file in one step. A crash leaves the old one, and at most a draft for `sweep`."""
    with _entry(machine, path) as (folder, name):
        draft = _draft(name)
        _discard(folder, draft)
        try:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            with open(descriptor, "wb") as stream:
                stream.write(file.data)
                stream.flush()
                grant(descriptor, file.access)
                os.fsync(descriptor)
            if validate:
                validate(f"/proc/{os.getpid()}/fd/{folder}/{draft}")
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except (OSError, HostprepError):
            _discard(folder, draft)
            raise
        _sync(folder)


def remove(machine: Machine, path: str) -> None:
    with suppress(FileNotFoundError), _entry(machine, path) as (folder, name):
        os.unlink(name, dir_fd=folder)
        _sync(folder)


def folder_access(machine: Machine, path: str) -> Permissions | None:
    try:
        with _entry(machine, path) as (folder, name):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None
    if not stat.S_ISDIR(status.st_mode):
        raise HostprepError(f"{path} is not a folder", "Move it aside.")
    return Permissions.of(status)


def write_folder(machine: Machine, path: str, access: Permissions) -> None:
    """A new folder appears under its name only once it has its owner and mode."""
    # On a file system that they share, several hosts may be making the same folder.
    for _ in range(_MOST_RACES):
        try:
            return _write_folder(machine, path, access)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
                raise
    return _write_folder(machine, path, access)


def _write_folder(machine: Machine, path: str, access: Permissions) -> None:
    is_new = folder_access(machine, path) is None
    with _entry(machine, path) as (folder, name):
        target = _draft(name) if is_new else name
        if is_new:
            _discard(folder, target)
            os.mkdir(target, 0o700, dir_fd=folder)
        descriptor = os.open(target, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
        try:
            grant(descriptor, access)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        if is_new:
            os.rename(target, name, src_dir_fd=folder, dst_dir_fd=folder)
            _sync(folder)


@contextmanager
def open_folder(machine: Machine, path: str) -> Iterator[int]:
    with _entry(machine, path) as (folder, name):
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def remove_folder_if_empty(machine: Machine, path: str) -> None:
    with suppress(FileNotFoundError), _entry(machine, path) as (folder, name):
        try:
            os.rmdir(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EBUSY):
                raise
        _sync(folder)


def missing_parents(machine: Machine, path: str) -> list[str]:
    """The folders to make before `path` can exist, outermost first."""
    parent = os.path.dirname(path)
    if parent == "/" or not parent or folder_access(machine, parent) is not None:
        return []
    return [*missing_parents(machine, parent), parent]


def sweep(machine: Machine, path: str) -> None:
    """Remove the draft that a crash may have left beside `path`."""
    with suppress(OSError, HostprepError), _entry(machine, path) as (folder, name):
        _discard(folder, _draft(name))


def _draft(name: str) -> str:
    # Hidden and with an ending of its own, so that no *.d folder's reader picks it up.
    return f".{name}.hostprep~"


def _discard(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        is_folder = stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)


def grant(descriptor: int, access: Permissions) -> None:
    os.fchown(descriptor, access.uid, access.gid)
    os.fchmod(descriptor, access.mode)


def _sync(folder: int) -> None:
    descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _expand_home(path: str) -> str:
    if not path.startswith("~"):
        return path
    user, _, rest = path[1:].partition("/")
    try:
        return f"{pwd.getpwnam(user).pw_dir}/{rest}"
    except KeyError:
        raise FileNotFoundError(errno.ENOENT, f"there is no user {user}", path) from None


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _trusted_link_target(folder: int, name: str, path: str) -> str | None:
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None
    if not stat.S_ISLNK(status.st_mode):
        return None
    if not {status.st_uid, os.fstat(folder).st_uid} <= {0, os.geteuid()}:
        raise HostprepError(
            f"{path} leads through the link {name!r}, which a user other than root can change",
            "hostprep does not follow such links. Remove it, or name the real path.",
        )
    return os.readlink(name, dir_fd=folder)


@contextmanager
def _entry(machine: Machine, path: str) -> Iterator[tuple[int, str]]:
    """The open folder that holds `path`, and its name there. `~user/...` starts at that user's home."""
    remaining, links = _parts(_expand_home(path)), 0
    folder = os.open(os.path.realpath(machine.root), _FOLDER)
    try:
        while True:
            name = remaining.pop(0) if remaining else "."
            target = _trusted_link_target(folder, name, path)
            if target is None and not remaining:
                yield folder, name
                return
            if target is None:
                inner = os.open(name, _FOLDER, dir_fd=folder)
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            else:
                remaining[:0] = _parts(target)
                inner = os.open(machine.root, _FOLDER) if target.startswith("/") else os.dup(folder)
            os.close(folder)
            folder = inner
    except OSError as error:
        error.filename, error.filename2 = path, None
        raise
    finally:
        os.close(folder)
