"""A Trainer's folder of checkpoints, as all ranks work on it together.

Every rank calls each method of `Checkpoints` at the same point. Ranks that see the same folder share the
reading, and the first of them does the renaming and deleting.
"""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from . import manifest
from .files import sync
from .manifest import Fingerprint, Manifest, RefusalError

# Trainer looks for "checkpoint-*", and its upload to the hub leaves out "_*".
SET_ASIDE = "_set_aside"

T = TypeVar("T")


class Ranks(Protocol):
    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Wait for all ranks, and return the value of each in rank order."""


def step_of(checkpoint: Path) -> int | None:
    match = re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", checkpoint.name)
    return int(match[1]) if match else None


def steps_in(folder: Path) -> list[int]:
    steps = (step_of(path) for path in folder.glob("checkpoint-*") if path.is_dir())
    return sorted(step for step in steps if step is not None)


def is_unfinished(folder: Path, step: int) -> bool:
    """Whether hostprep saw this save begin and never sealed it."""
    sealed = (folder / f"checkpoint-{step}" / manifest.FILE_NAME).exists()
    return _saving_mark(folder, step).exists() and not sealed


def _saving_mark(folder: Path, step: int) -> Path:
    return folder / f".checkpoint-{step}.saving"


class Checkpoints:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self.ranks = ranks
        folder.mkdir(parents=True, exist_ok=True)
        self.sharers = self._find_sharers()
        self._leads = self.sharers[0] == ranks.rank

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def begin_save(self, step: int) -> None:
        """Mark the save, so that what a kill leaves of it is never taken for a checkpoint to adopt."""
        _saving_mark(self.folder, step).touch()
        (self.path(step) / manifest.FILE_NAME).unlink(missing_ok=True)
        if self._leads:
            sync(self.folder)

    def seal(self, step: int, train_call: int = 1) -> None:
        checkpoint = self.path(step)

        def sync_and_read(name: str) -> Fingerprint:
            sync(checkpoint / name)
            return manifest.fingerprint(checkpoint / name)

        self.ranks.gather("saved")
        # NFS may not list another node's new files yet, so all sharers' listings are joined.
        files = self._each_file(self._join(manifest.list_files(checkpoint)), sync_and_read)
        if self._leads:
            manifest.write_manifest(checkpoint, Manifest(step, self.ranks.size, train_call, files))
        self.ranks.gather("sealed")
        if self._leads:
            _saving_mark(self.folder, step).unlink(missing_ok=True)

    def damage(self, step: int, files: dict[str, Fingerprint]) -> str | None:
        sizes = {name: expected.size for name, expected in files.items()}
        found = self._each_file(sizes, lambda name: manifest.damage(self.path(step), name, files[name]))
        return next((found[name] for name in sorted(found) if found[name]), None)

    def set_aside(self, step: int) -> None:
        if self._leads:
            if self.path(step).exists():
                (self.folder / SET_ASIDE).mkdir(exist_ok=True)
                label = f"{time.strftime('%Y%m%dT%H%M%S')}-{uuid.uuid4().hex[:4]}"
                self.path(step).rename(self.folder / SET_ASIDE / f"checkpoint-{step}.{label}")
                sync(self.folder)
            _saving_mark(self.folder, step).unlink(missing_ok=True)
        self.ranks.gather("set aside")

    def prune(self, limit: int, keep: set[int]) -> None:
        """Delete the oldest checkpoints beyond `limit`, as save_total_limit does, but none of `keep`."""
        if self._leads:
            steps = steps_in(self.folder)
            spare = [step for step in steps if step not in keep]
            for step in spare[: max(len(steps) - limit, 0)]:
                shutil.rmtree(self.path(step), ignore_errors=True)
        self.ranks.gather("pruned")

    def _find_sharers(self) -> list[int]:
        """The ranks that see this same folder, found by whose files show up in it."""
        tokens = self.ranks.gather(uuid.uuid4().hex)
        probes = [self.folder / f".hostprep-probe-{token}" for token in tokens]
        probes[self.ranks.rank].touch()
        self.ranks.gather("written")
        seen = [rank for rank, probe in enumerate(probes) if probe.exists()]
        views = self.ranks.gather(seen)
        probes[self.ranks.rank].unlink()
        if any(views[other] != view for view in views for other in view):
            raise RefusalError(
                f"some nodes see each other's new files in {self.folder} only later. "
                "Use a local folder, or a shared file system that shows a file once it is closed."
            )
        return seen

    def _each_file(self, sizes: dict[str, int], work: Callable[[str], T]) -> dict[str, T]:
        largest_first = sorted(sizes, key=lambda name: (-sizes[name], name))
        mine = largest_first[self.sharers.index(self.ranks.rank) :: len(self.sharers)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            return self._join(dict(zip(mine, pool.map(work, mine), strict=True)))

    def _join(self, part: dict[str, T]) -> dict[str, T]:
        parts = self.ranks.gather(part)
        return {name: value for rank in self.sharers for name, value in parts[rank].items()}
