"""All that the session knows of the training library that drives it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from hostprep.runtime.checkpoints.copies import ReadFile
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.resume import CheckpointLayout
from hostprep.runtime.run.record import RunRecord


class Shard(NamedTuple):
    """This rank's part of a weight."""

    values: Any
    whole_shape: Any
    has_first_values: bool


class Framework(Protocol):
    """An adapter makes one for each session."""

    folder: Path  # of the checkpoints
    device: Any
    keep: int | None  # the script's own limit for the number of checkpoints
    saves: bool  # without being asked to
    cannot_change: tuple[str, ...]  # settings without which it cannot load a checkpoint at all
    layout: CheckpointLayout

    def models(self) -> list[Any]: ...

    def shard_of(self, weight: Any) -> Shard | None:
        """None, unless the library splits it in a way that torch does not know."""

    def was_loaded(self, weight: Any) -> bool:
        """From a file, and so not drawn at random."""

    def describe(self) -> RunRecord:
        """The settings, length and data of this launch. The session adds the weights."""

    def record_of(self, read: ReadFile, world_size: int, current: RunRecord) -> RunRecord:
        """What the library itself stored in a checkpoint that has no record."""
        return RunRecord()

    def saved_here(self, read: ReadFile) -> bool:
        """Whether a copy without a record comes from this folder."""

    def best_step(self, checkpoint: Path) -> int | None:
        return None

    def save_on_each_node(self, checkpoints: Checkpoints) -> None:
        """Called if the nodes share no folder. It may refuse."""

    def resharded(self, checkpoints: Checkpoints, step: int) -> AbstractContextManager[Path]:
        """A folder to load in place of a sharded checkpoint that another number of ranks has saved."""
