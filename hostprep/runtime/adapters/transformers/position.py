"""A Trainer's place in its data. Trainer works that out from the step, which assumes one batch size."""

# A subclass fills in only the empty hooks that its loop needs.
# ruff: noqa: B027
from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from typing import Any

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.accelerate.data_position import INEXACT_WARNING, rest_of_epoch
from hostprep.runtime.adapters.accelerate.sampler_state import SamplerState
from hostprep.runtime.adapters.transformers.structure import saved_state
from hostprep.runtime.run.record import GLOBAL_BATCH
from hostprep.runtime.session import Session


class TrainerPosition(ABC):
    """A subclass for each shape of Trainer's loop follows the place, and steers a resume to it."""

    def __init__(self, trainer: Any, session: Session, start: str | None) -> None:
        self.epoch = self.rows = 0  # of that epoch, on all ranks together
        self._trainer = trainer
        self._session = session
        self._start = start  # the checkpoint that Trainer loads
        self._rows_per_step = self._steps_per_epoch = 0
        self._rest: Any = None  # of the interrupted epoch
        self._sampler_state = SamplerState(session)

    @abstractmethod
    def attached(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def skip_training(self) -> None:
        """Trainer looks at max_steps only after a step, so it would take one too many."""

    @abstractmethod
    def step_ended(self, state: Any) -> bool:
        """Whether it was the last of its epoch."""

    def state_loaded(self, state: Any) -> None:
        """Trainer is about to use this state of a sealed checkpoint."""

    def begin(self, loader: Any) -> None:
        if not self._rows_per_step and self._session.stage.has_changed(GLOBAL_BATCH):
            raise RefusalError(
                "this trainer has a loop of its own, which cannot be made to keep its place in the data with "
                "another global batch. Change that back, or restart the job with --from-step 0.",
                "settings-changed",
            )

    def begin_epoch(self) -> None:
        """After the script's callbacks."""

    def begin_batch(self) -> None:
        """Before its forward pass."""

    def end_epoch(self, control: Any) -> None:
        """After the script's callbacks."""

    def progress(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "rows": self.rows} if self._rows_per_step else {}

    def save(self, step: int) -> None:
        self._sampler_state.save(step, is_within_epoch=self.rows > 0)

    def _cut_anew(self, loader: Any) -> Any:
        """The rest of the epoch, in batches of the present size."""
        args = self._trainer.args
        rows_per_batch = self._rows_per_step // args.gradient_accumulation_steps
        is_replayed = self._sampler_state.will_replay
        rest, is_exact = rest_of_epoch(loader, self.rows, rows_per_batch, args.world_size, is_replayed)
        if not is_exact:
            self._session.reporter.warn_once(INEXACT_WARNING)
        return rest

    def _saved_position(self, has_length: bool) -> tuple[int, int]:
        stage = self._session.stage
        assert stage.resumed is not None
        step, progress = stage.resumed.step, stage.resumed.progress or {}
        if "rows" in progress:
            return progress["epoch"], progress["rows"]
        batch = int(stage.saved_record.settings.get(GLOBAL_BATCH, self._rows_per_step))
        if not has_length:
            return 0, step * batch
        per_epoch = self._steps_per_epoch
        if batch != self._rows_per_step:
            state = saved_state(self._session.checkpoints.path(step))
            per_epoch = math.ceil(step / state["epoch"] - 1e-6)
        return step // per_epoch, step % per_epoch * batch
