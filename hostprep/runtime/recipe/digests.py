"""What data files hold, whatever their names and times. A file is read for this once, until it changes."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import datasets

from hostprep.atomic import replace_file
from hostprep.errors import RefusalError
from hostprep.runtime.reporter import this_rank

_BLOCK = 4 * 2**20
_READERS = 8
_WORTH_A_LINE = 2**30
_GZIP = b"\x1f\x8b"
# The coarsest tick of a file system's clock. Within it, another edit could leave a file's times as they are.
_SETTLED_SECONDS = 2
_DIGEST_LENGTH = 64


@dataclass(frozen=True)
class DataFile:
    place: str  # its path or URL
    size: int
    changed_ns: int  # 0 where that is not known
    open: Callable[[], IO[bytes]]

    @classmethod
    def at(cls, path: Path) -> DataFile:
        try:
            status = path.stat()
        except OSError as error:
            raise RefusalError(f"cannot read {path}: {error.strerror}") from None
        # Not the time of modification, which cp -p, rsync and tar set as they please.
        return cls(str(path.resolve()), status.st_size, status.st_ctime_ns, lambda: path.open("rb"))


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "hostprep"


def digest_of(files: Iterable[DataFile]) -> str:
    """In their order. That of one plain file is its SHA-256."""
    listed = list(files)
    unread = sum(file.size for file in listed if _remembered(file) is None)
    if unread >= _WORTH_A_LINE:
        this_rank().say(f"reading {unread / 2**30:.1f} GiB of data for its checksum")
    with ThreadPoolExecutor(_READERS) as readers:
        digests = list(readers.map(lambda file: _remembered(file) or _read(file), listed))
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()


def content_of(files: list[DataFile]) -> str:
    """For the run's record."""
    size = sum(file.size for file in files)
    where = f" in {len(files)} files" if len(files) > 1 else ""
    return f"{size:,} bytes{where} (sha256 {digest_of(files)[:16]})"


def _note_for(file: DataFile) -> Path:
    name = hashlib.sha256(repr((file.place, file.size, file.changed_ns)).encode()).hexdigest()
    return cache_folder() / "digests" / name


def _remembered(file: DataFile) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        digest = _note_for(file).read_text()
        return digest if len(digest) == _DIGEST_LENGTH else None
    return None


def _read(file: DataFile) -> str:
    is_settled = 0 < file.changed_ns < time.time_ns() - _SETTLED_SECONDS * 10**9
    try:
        with file.open() as stream:
            start = stream.read(8)
            # gzip's header holds the time at which it ran.
            digest = hashlib.sha256(start[:4] if start.startswith(_GZIP) else start)
            while block := stream.read(_BLOCK):
                digest.update(block)
    except OSError as error:
        raise RefusalError(f"cannot read {file.place}: {error.strerror or error}") from None
    if is_settled:
        with contextlib.suppress(OSError):
            _note_for(file).parent.mkdir(parents=True, exist_ok=True)
            replace_file(_note_for(file), digest.hexdigest().encode(), durable=False)
    return digest.hexdigest()
