"""Uploads result files to one folder of the copy, and makes sure that they have arrived whole."""

import contextlib
import hashlib
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from hostprep.node.supervisor.copying.result_files import ResultFile
from hostprep.node.supervisor.copying.secret_search import SecretSearch
from hostprep.protocol.results_record import CopiedFile
from hostprep.runtime.checkpoints.remotes import Remote
from hostprep.wording import some_of

_BLOCK = 4 * 2**20
# What a failed upload has to send again at the most, and enough files for rclone's parallel transfers.
_BATCH_BYTES, _BATCH_FILES = 4 * 2**30, 4


class Transfer:
    def __init__(self, remote: Remote, folder: str, secrets: Mapping[str, str], scratch: str) -> None:
        self._remote, self._folder, self._scratch = remote, folder, scratch
        self._secrets = SecretSearch(secrets)

    def send(self, files: list[ResultFile]) -> dict[str, CopiedFile | None]:
        """Gives None for a file that holds a secret, and nothing for one that has gone."""
        before = {file: stamp_of(file.path) for file in files}
        with contextlib.suppress(_SourceChangedError):
            return self._send(files, before)
        # Such as a log that is still open. It goes as it is at this moment.
        steady = [file for file in files if stamp_of(file.path) == before[file]]
        with tempfile.TemporaryDirectory(dir=self._scratch, prefix="results-") as folder:
            for file in set(files) - set(steady):
                held = replace(file, base=Path(folder, file.place))
                held.path.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy2(file.path, held.path)
                    steady.append(held)
            return self._send(steady, {file: stamp_of(file.path) for file in steady})

    def differing(self, files: Iterable[ResultFile]) -> list[ResultFile]:
        return [
            group[inner]
            for base, folder, group in self._by_base(files)
            for inner in self._remote.differing(base, group, folder)
        ]

    def write(self, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch, prefix="results-") as folder:
            Path(folder, name).write_bytes(content)
            self._remote.upload(Path(folder), [name], self._folder)
        if self._remote.read(f"{self._folder}/{name}") != content:
            raise OSError(f"{name} did not arrive whole")

    def examine(self, file: ResultFile) -> CopiedFile | None:
        secrets = self._secrets.forms_for(file.path)
        digest, tail, overlap = hashlib.sha256(), b"", max(map(len, secrets), default=1)
        with open(file.path, "rb") as opened:
            status = os.fstat(opened.fileno())
            while block := opened.read(_BLOCK):
                digest.update(block)
                window = tail + block if secrets else b""
                if any(secret in window for secret in secrets):
                    return None
                tail = block[-overlap:]
        return CopiedFile(size=status.st_size, sha256=digest.hexdigest(), changed=status.st_mtime_ns)

    def _send(
        self, files: list[ResultFile], stamps: dict[ResultFile, tuple[int, int] | None]
    ) -> dict[str, CopiedFile | None]:
        try:
            found = {file: self.examine(file) for file in files if stamps[file]}
            clean = [file for file, entry in found.items() if entry]
            for base, folder, group in self._by_base(clean):
                self._remote.upload(base, group, folder)
            if wrong := self.differing(clean):
                raise OSError(f"{some_of([file.name for file in wrong])} did not arrive whole")
        except OSError:
            _require_unchanged(stamps)
            raise
        _require_unchanged(stamps)
        return {file.name: entry for file, entry in found.items()}

    def _by_base(self, files: Iterable[ResultFile]) -> Iterator[tuple[Path, str, dict[str, ResultFile]]]:
        groups: dict[tuple[Path, str], dict[str, ResultFile]] = defaultdict(dict)
        for file in files:
            groups[file.base, file.place][file.inner] = file
        for (base, place), group in groups.items():
            yield base, posixpath.join(self._folder, place).rstrip("/"), group


class _SourceChangedError(OSError):
    pass


def _require_unchanged(stamps: dict[ResultFile, tuple[int, int] | None]) -> None:
    if changed := [file.name for file, stamp in stamps.items() if stamp_of(file.path) != stamp]:
        raise _SourceChangedError(f"{some_of(changed)} changed while it was being copied")


def stamp_of(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def in_batches(files: list[ResultFile]) -> Iterator[list[ResultFile]]:
    batch, size = [], 0
    for file in files:
        batch.append(file)
        size += (stamp_of(file.path) or (0, 0))[0]
        if size >= _BATCH_BYTES and len(batch) >= _BATCH_FILES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
