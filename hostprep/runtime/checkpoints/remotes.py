"""The places that `checkpoints.copy_to` can name: a folder, or whatever rclone reaches."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from hostprep.atomic import sync
from hostprep.protocol.job_spec import is_folder
from hostprep.protocol.manifest import fingerprint
from hostprep.runtime.checkpoints.disks import Disks
from hostprep.runtime.checkpoints.rclone_settings import RcloneSettings

_RCLONE_NOT_FOUND = (3, 4)
_RCLONE = ("rclone", "--ask-password=false")
# Without a walk through the folder, where any dangling link would be an error.
_LISTED = ("--copy-links", "--files-from-raw=-", "--no-traverse")
_LOG_ENTRY = re.compile(r"^\d{4}/\d\d/\d\d [\d:.]+ ", re.MULTILINE)
_NO_BUCKET = re.compile(rb"NoSuchBucket|specified bucket does not exist")
# In its lists, rclone writes a control character as Unicode's picture of it.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(0x20)} | {0x7F: 0x2421}


class Remote(Protocol):
    """Names are relative to the job's place there. Any failure is an OSError."""

    def folders(self, inside: str) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...

    def upload(self, source: Path, files: Iterable[str], folder: str) -> None: ...

    def differing(self, source: Path, files: Collection[str], folder: str) -> list[str]:
        """The files that are not known to be there whole."""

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
        _require_mounted(self._volume)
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

    def differing(self, source: Path, files: Collection[str], folder: str) -> list[str]:
        there = self._root / folder
        return [name for name in files if not _is_copy(there / name, source / name)]

    def download(self, folder: str, files: Iterable[str], target: Path) -> None:
        source = self._root / folder
        _copy(source, [name for name in files if (source / name).exists()], target)

    def move(self, folder: str, target: str) -> None:
        (self._root / target).parent.mkdir(parents=True, exist_ok=True)
        (self._root / folder).rename(self._root / target)

    def delete(self, folder: str) -> None:
        shutil.rmtree(self._root / folder)


def _require_mounted(folder: Path) -> None:
    if volume := Disks().absent_volume(folder):
        raise OSError(f"{volume} is not mounted")


def _is_copy(copy: Path, original: Path) -> bool:
    if not copy.is_file():
        return False
    with open(copy, "rb") as file:  # or the page cache would answer for the disk
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return fingerprint(copy) == fingerprint(original)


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
        self._settings = RcloneSettings.of(remote, os.environ if env is None else env)
        remote = self._settings.address
        self._root = f"{remote}{'' if remote.endswith((':', '/')) else '/'}{place}"

    def folders(self, inside: str) -> list[str]:
        path = f"{self._root}/{inside}".rstrip("/")
        listed = self._run("lsf", "--dirs-only", "--dir-slash=false", "--", path, may_be_absent=True)
        return os.fsdecode(listed).splitlines()

    def read(self, name: str) -> bytes | None:
        return self._run("cat", "--", f"{self._root}/{name}", may_be_absent=True) or None

    def upload(self, source: Path, files: Iterable[str], folder: str) -> None:
        # Where a remote keeps no times, rclone would take any file of the same size for this one.
        options = ("--ignore-times", *_LISTED)
        self._run("copy", *options, "--", str(source), f"{self._root}/{folder}", stdin=_listed(files))

    def differing(self, source: Path, files: Collection[str], folder: str) -> list[str]:
        arguments = (
            "check",
            "--one-way",
            "--combined=-",
            *_LISTED,
            "--",
            str(source),
            f"{self._root}/{folder}",
        )
        # Its exit status is no help: it is 0 for a listed file that it has passed over.
        lines = set(self._call(arguments, _listed(files), self._settings.env).stdout.split(b"\n"))
        return [name for name in files if b"= " + _listed([name])[:-1] not in lines]

    def download(self, folder: str, files: Iterable[str], target: Path) -> None:
        options = ("--copy-links", "--files-from-raw=-")
        self._run("copy", *options, "--", f"{self._root}/{folder}", str(target), stdin=_listed(files))

    def move(self, folder: str, target: str) -> None:
        self._run("moveto", "--", f"{self._root}/{folder}", f"{self._root}/{target}")

    def delete(self, folder: str) -> None:
        self._run("purge", "--", f"{self._root}/{folder}")

    def _run(self, *arguments: str, stdin: bytes = b"", may_be_absent: bool = False) -> bytes:
        settings = self._settings
        if settings.folder:
            _require_mounted(Path(settings.folder))
        done = self._call(arguments, stdin, settings.env)
        if done.returncode and not may_be_absent and settings.bucket_check and _NO_BUCKET.search(done.stderr):
            done = self._call(arguments, stdin, settings.env | {settings.bucket_check: "false"})
        if done.returncode and not (may_be_absent and done.returncode in _RCLONE_NOT_FOUND):
            raise OSError(f"rclone {arguments[0]} failed: {_last_error(done.stderr) or done.returncode}")
        return done.stdout

    @staticmethod
    def _call(
        arguments: Iterable[str], stdin: bytes, env: dict[str, str]
    ) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([*_RCLONE, *arguments], input=stdin, capture_output=True, check=False, env=env)


def _last_error(log: bytes) -> str:
    """Without its time, and on one line."""
    entries = _LOG_ENTRY.split(log.decode(errors="replace"))
    last = next((each for each in reversed(entries) if "Failed to" in each), entries[-1])
    text = " ".join(re.sub(r"^.*?Failed to \w+(?: with \d+ errors: last error was)?: ", "", last).split())
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-250:]}"


def _listed(files: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(name.translate(_CONTROL_PICTURES)) + b"\n" for name in files)
