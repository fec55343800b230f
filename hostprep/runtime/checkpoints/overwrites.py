"""Writing over a saved file so that a kill leaves the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hostprep.atomic import sync
from hostprep.runtime.checkpoints.file_formats import is_whole

DRAFT_PREFIX = ".hostprep-draft-"
PREVIOUS_SUFFIX = ".hostprep-previous"


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path | None]:
    """Where to write in place of `path`, or None if only the file itself will do."""
    target, folder = Path(os.path.realpath(path)), None
    with contextlib.suppress(OSError):  # the save then reports its own error
        if not os.path.lexists(target) or _may_be_replaced(target):
            folder = tempfile.mkdtemp(prefix=f"{DRAFT_PREFIX}{os.getpid()}-", dir=target.parent)
    if folder is None:
        yield None
        return
    try:
        # Under the same name, which torch writes into the file.
        yield (draft := Path(folder, path.name))
        with contextlib.suppress(FileNotFoundError):
            _take_rights(target, draft)
            sync(draft)  # or a power cut could leave neither
        try:
            draft.replace(target)
        except OSError:  # a mount point, or another user's file in a sticky folder
            shutil.copyfile(draft, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def keep_previous(path: Path) -> None:
    """Before a file is opened to be emptied. `settle` then keeps one of the two."""
    settle(path)
    path.rename(previous := _previous(path))
    path.touch(mode=0o600)
    _take_rights(previous, path)


def settle(path: Path) -> bool:
    """Once nothing writes to it any more. Returns whether the previous content had to come back."""
    if not (previous := _previous(path)).exists():
        return False
    if not path.exists() or is_whole(path) is False:
        previous.replace(path)
        return True
    sync(path)
    previous.unlink()
    return False


def remove_drafts(folder: Path, pid: int) -> None:
    for draft in folder.glob(f"{DRAFT_PREFIX}{pid}-*"):
        shutil.rmtree(draft, ignore_errors=True)


def unlink_from_others(path: Path, keeps_content: bool) -> None:
    """Gives the name a file of its own, so that a write does not reach the other hard links."""
    with tempfile.TemporaryDirectory(prefix=f"{DRAFT_PREFIX}{os.getpid()}-", dir=path.parent) as folder:
        (own := Path(folder, path.name)).touch()
        if keeps_content:
            shutil.copyfile(path, own)
        _take_rights(path, own)
        own.replace(path)


def open_for_writing(process: int | str = "self") -> set[Path]:
    """The files that a process has open so."""
    found = set()
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(OSError):
            if link.lstat().st_mode & stat.S_IWUSR:
                found.add(link.readlink())
    return found


def _may_be_replaced(target: Path) -> bool:
    """A script may read an empty file that it has made, or a temporary one, through its open descriptor."""
    is_writable = target.is_file() and os.access(target, os.W_OK)
    return is_writable and target.stat().st_size > 0 and target not in open_for_writing()


def _take_rights(source: Path, target: Path) -> None:
    status = source.stat()
    with contextlib.suppress(OSError):  # object-store mounts refuse both
        target.chmod(stat.S_IMODE(status.st_mode))
        os.chown(target, status.st_uid, status.st_gid)


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}{PREVIOUS_SUFFIX}")
