"""What `push` sends: a file, or a folder with all that its links lead to."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hostprep.config.textfile import suggest_file
from hostprep.errors import HostprepError, InputError


@dataclass
class Source:
    path: Path
    name: str  # of the folder that it becomes; empty if its files go straight into the destination
    folders: list[str]  # within it, each before those inside it

    @classmethod
    def at(cls, typed: str, has_destination: bool) -> "Source":
        """A slash at its end means a folder's contents, as to rsync. Shells add one, so only with a DEST."""
        path = Path(os.path.abspath(typed))
        if not (typed and (path.is_dir() or path.is_file())):
            raise InputError(f"there is no file or folder {typed}", suggest_file(Path(typed)))
        if shutil.which("rsync") is None:
            raise HostprepError("push needs rsync on this machine", "Install rsync 3.1.3 or later.")
        if not path.is_dir():
            return cls(path, "", ["."])
        try:
            folders = [str(folder) for folder in _folders(path, Path())]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return cls(path, "" if has_destination and typed.endswith(("/", "/.")) else path.name, folders)


def _folders(top: Path, inner: Path) -> Iterator[Path]:
    yield inner
    with os.scandir(top / inner) as entries:
        names = [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
    for path in (inner / name for name in names):
        if not (top / path).is_symlink() or _is_copied_as_a_folder(top, path):
            yield from _folders(top, path)


def _is_copied_as_a_folder(top: Path, link: Path) -> bool:
    """A link that stays within the source arrives as a link."""
    path, target = top / link, os.readlink(top / link)
    if os.path.normpath(link.parent / target).partition("/")[0] not in ("", ".."):
        return False
    if not path.exists():
        raise InputError(f"{path} is a link to {target}, which does not exist", "Mend it, or remove it.")
    if any((top / above).resolve().is_relative_to(path.resolve()) for above in link.parents):
        problem = f"{path} is a link to {path.resolve()}, which holds the link itself"
        raise InputError(problem, "All of that folder would be sent. Remove the link.")
    return path.is_dir()
