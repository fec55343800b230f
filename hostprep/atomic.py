"""Writing files so that a kill or a power cut leaves the old content or the new, never a part."""

from __future__ import annotations

import errno
import os
from pathlib import Path

_RESERVE = 4096


def replace_file(path: Path, content: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(content)
        file.flush()
        # Object-store and SMB mounts may refuse a chmod, so only ask for one that changes something.
        if mode & ~os.fstat(file.fileno()).st_mode:
            os.fchmod(file.fileno(), mode)
        if durable:
            os.fsync(file.fileno())
    temporary.replace(path)
    if durable:
        sync(path.parent)


def replace_on_any_disk(path: Path, content: bytes, *, durable: bool = True) -> None:
    """For JSON that must be updated on a full disk too, where that is the news.

    Padding holds blocks in reserve. Only when the disk is full is the file overwritten where it lies.
    """
    content = content.ljust((len(content) // _RESERVE + 2) * _RESERVE)
    try:
        replace_file(path, content, durable=durable)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
        with open(path, "r+b", buffering=0) as file:
            size, content = os.fstat(file.fileno()).st_size, content.rstrip()
            if len(content) > size:
                raise
            file.write(content.ljust(size))


def free_bytes(folder: Path) -> int | None:
    """None where the file system does not say, as with a mounted bucket."""
    usage = os.statvfs(folder)
    blocks = usage.f_bfree if os.geteuid() == 0 else usage.f_bavail
    return blocks * usage.f_frsize if usage.f_blocks else None


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)
