"""The places that `checkpoints.copy_to` can name: a folder, or whatever rclone reaches."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from hostprep.atomic import sync
from hostprep.protocol.job_spec import is_folder

_RCLONE_NOT_FOUND = (3, 4)
# Its own ten tries of each request stay; three more rounds of them would only delay the bad news.
_RCLONE = ("rclone", "--retries=1", "--ask-password=false")


class Remote(Protocol):
    """Names are relative to the job's place there. Any failure is an OSError."""

    def folders(self, inside: str) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...

    def upload(self, source: Path, files: Iterable[str], folder: str) -> None: ...

    def download(self, folder: str, files: Iterable[str], target: Path) -> None: ...

    def move(self, folder: str, target: str) -> None: ...

    def delete(self, folder: str) -> None: ...


def remote_at(copy_to: str, place: str, env: Mapping[str, str] | None = None) -> Remote:
    """`env` is the job's, for a caller outside it."""
    return _Folder(Path(copy_to), place) if is_folder(copy_to) else _Rclone(copy_to, place, env)


class _Folder:
    def __init__(self, volume: Path, place: str) -> None:
        self._volume = volume
        self._place = place

    @property
    def _root(self) -> Path:
        self._volume.stat()  # it is never made here: its volume may not be mounted
        return self._volume / self._place

    def folders(self, inside: str) -> list[str]:
        path = self._root / inside
        return os.listdir(path) if path.exists() else []

    def read(self, name: str) -> bytes | None:
        path = self._root / name
        return path.read_bytes() if path.exists() else None

    def upload(self, source: Path, files: Iterable[str], folder: str) -> None:
        _copy(source, files, self._root / folder)

    def download(self, folder: str, files: Iterable[str], target: Path) -> None:
        source = self._root / folder
        _copy(source, [name for name in files if (source / name).exists()], target)

    def move(self, folder: str, target: str) -> None:
        (self._root / target).parent.mkdir(parents=True, exist_ok=True)
        (self._root / folder).rename(self._root / target)

    def delete(self, folder: str) -> None:
        shutil.rmtree(self._root / folder)


def _copy(source: Path, files: Iterable[str], target: Path) -> None:
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        # A kill must not leave half a manifest, least of all in place of a whole one.
        draft = (target / name).with_name(".copying")
        shutil.copyfile(source / name, draft)
        sync(draft)
        draft.replace(target / name)
        for path in ((target / name).parent, target, target.parent):
            sync(path)


class _Rclone:
    def __init__(self, remote: str, place: str, env: Mapping[str, str] | None) -> None:
        self._env = env
        self._root = f"{remote}{'' if remote.endswith((':', '/')) else '/'}{place}"

    def folders(self, inside: str) -> list[str]:
        path = f"{self._root}/{inside}".rstrip("/")
        listed = self._run("lsf", "--dirs-only", "--dir-slash=false", "--", path, may_be_absent=True)
        return os.fsdecode(listed).splitlines()

    def read(self, name: str) -> bytes | None:
        return self._run("cat", "--", f"{self._root}/{name}", may_be_absent=True) or None

    def upload(self, source: Path, files: Iterable[str], folder: str) -> None:
        self._copy(str(source), files, f"{self._root}/{folder}")

    def download(self, folder: str, files: Iterable[str], target: Path) -> None:
        self._copy(f"{self._root}/{folder}", files, str(target))

    def move(self, folder: str, target: str) -> None:
        self._run("moveto", "--", f"{self._root}/{folder}", f"{self._root}/{target}")

    def delete(self, folder: str) -> None:
        self._run("purge", "--", f"{self._root}/{folder}")

    def _copy(self, source: str, files: Iterable[str], target: str) -> None:
        listed = b"".join(os.fsencode(name) + b"\n" for name in files)
        self._run("copy", "--copy-links", "--files-from-raw=-", "--", source, target, stdin=listed)

    def _run(self, *arguments: str, stdin: bytes = b"", may_be_absent: bool = False) -> bytes:
        done = subprocess.run(
            [*_RCLONE, *arguments], input=stdin, capture_output=True, check=False, env=self._env
        )
        if done.returncode and not (may_be_absent and done.returncode in _RCLONE_NOT_FOUND):
            said = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
            raise OSError(
                f"rclone {arguments[0]} failed: {' '.join(line.strip() for line in said[-2:])[-400:]}"
            )
        return done.stdout
