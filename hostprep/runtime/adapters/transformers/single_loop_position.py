"""The place in the data before transformers 5.3, where one method of Trainer runs all epochs.

Those releases resume at another batch, or in another epoch, or leave out the epoch's last step, unless the
accumulation steps divide the epoch. So Trainer is told to skip nothing, and gets the rest as a short epoch.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_utils import has_length

from hostprep.runtime.adapters.accelerate.data_position import skip_batches
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.torch import random_state
from hostprep.runtime.adapters.transformers.position import TrainerPosition
from hostprep.runtime.adapters.transformers.resumed_loader import AlignedBatches, ResumedLoader, StepInEpoch
from hostprep.runtime.adapters.transformers.structure import saved_state
from hostprep.runtime.adapters.transformers.trainer_framework import global_batch
from hostprep.runtime.run.record import GLOBAL_BATCH
from hostprep.runtime.session import Session
from hostprep.runtime.versions import release_of

_RELEASE = release_of(transformers.__version__)
_STEPS_SPAN_EPOCHS = _RELEASE < (4, 47)
_MAY_LEAVE_BATCHES_OVER = _RELEASE < (4, 52)  # whose gradients go into the next epoch's first step
_RANDOM_FILE = "hostprep-random-{}-state.json"


class _FirstCallback(TrainerCallback):  # type: ignore[misc]
    """Corrects Trainer's state before the script's callbacks see it."""

    def __init__(self, position: SingleLoopPosition) -> None:
        self._position = position

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.correct_start(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.correct_epoch(state)


class SingleLoopPosition(TrainerPosition):
    def __init__(self, trainer: Any, session: Session, start: str | None) -> None:
        super().__init__(trainer, session, start)
        sealed = session.stage.resumed
        self._saved: dict[str, Any] = (sealed and sealed.progress) or {}
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._load_random_state = trainer._load_rng_state
        self._loader: ResumedLoader | None = None
        self._batches = self._batches_left = 0  # of an epoch
        self._extra_steps: int | None = self._saved.get("extra_steps")  # None while there was one batch size
        self._first_epoch = self._epoch_shift = 0  # as Trainer counts, and from there to the run's count
        self._rows_before = 0  # the rest's first
        self._is_resuming = self._is_cut_anew = self._is_skipping = False
        self._at_step: dict[str, Any] | None = None  # the random state, once a batch has followed the step
        self._until_begin, self._until_epoch, self._in_epoch = (contextlib.ExitStack() for _ in range(3))

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer, first = self._trainer, _FirstCallback(self)
        own: dict[str, Any] = {}
        if self._session.stage.resumed:
            self._get_loader, own["get_train_dataloader"] = trainer.get_train_dataloader, self._resumed_loader
        trainer.callback_handler.callbacks.insert(0, first)
        try:
            with overridden(trainer, **own), self._in_epoch, self._until_epoch, self._until_begin:
                yield
        finally:
            trainer.remove_callback(first)

    def state_loaded(self, state: Any) -> None:
        if self._is_resuming:
            state.global_step = StepInEpoch(state.global_step)
            state.global_step.first_epoch = self._first_epoch

    def correct_start(self, state: Any) -> None:
        self._until_begin.close()
        if self._loader is None:
            return
        state.global_step = int(state.global_step)
        self._trainer.callback_handler.train_dataloader = self._loader.whole
        for name in ("logging_steps", "eval_steps", "save_steps"):  # or the saved intervals would hold
            if (every := getattr(self._trainer.args, name)) is not None:
                setattr(state, name, math.ceil(state.max_steps * every) if every < 1 else every)

    def begin(self, loader: Any) -> None:
        super().begin(loader)
        if self._loader is None:
            self._measure(loader)
            self._sampler_state.watch(loader)
        elif self._rest is not None:
            self._loader.rest = self._rest
            if self._batches and not _STEPS_SPAN_EPOCHS:
                self._loader.length = len(self._rest)

    def skip_training(self) -> None:
        self._is_skipping = True
        if self._loader is not None:
            self._loader.rest = []

    def begin_epoch(self) -> None:
        self._until_epoch.close()
        self._in_epoch.close()  # one that ran out of memory
        if self._is_resuming:
            if self._rest is None:
                self._load_random_state(self._start)
            self._in_epoch.enter_context(overridden(self._trainer, **self._methods_for_first_epoch()))
        self._in_epoch.enter_context(self._sampler_state.epoch())

    def begin_batch(self) -> None:
        if self._at_step is None and self._accumulation > 1:
            self._at_step = random_state.capture(self._generators())

    def correct_epoch(self, state: Any) -> None:
        whole = self._batches or self._trainer.args.max_steps * self._accumulation
        rows_per_batch, counted = self._rows_per_step // self._accumulation, math.ceil(state.epoch) - 1
        done = round((state.epoch - counted) * ((self._loader is not None and self._loader.length) or whole))
        self.epoch, self.rows = counted + self._epoch_shift, self._rows_before + done * rows_per_batch
        done += (before := math.ceil(self._rows_before / rows_per_batch))
        if self._is_cut_anew and self._batches:
            whole = before + len(self._rest)
        state.epoch, self._batches_left = self.epoch + done / whole, whole - done
        if self._batches and not self._batches_left:
            self.epoch, self.rows = self.epoch + 1, 0

    def step_ended(self, state: Any) -> bool:
        self._at_step = None
        return self._batches_left < (self._accumulation if self._batches and _MAY_LEAVE_BATCHES_OVER else 1)

    def end_epoch(self, control: Any) -> None:
        self._in_epoch.close()
        if not self._is_resuming:
            return
        assert self._loader is not None
        has_stepped = self._trainer.state.global_step != self._session.stage.resumed.step  # type: ignore[union-attr]
        if self._rest is not None and not (has_stepped or self._is_skipping):
            control.should_training_stop = False  # Trainer takes an empty rest for empty data
        if self._is_skipping or (self._saved.get("has_ended_epoch") and not has_stepped):
            # The batches that were left over have their gradients back. All else came before the save.
            control.should_log = control.should_evaluate = control.should_save = False
            self._load_random_state(self._start)
        self._rest = self._loader.rest = self._loader.length = None
        self._is_resuming, self._is_cut_anew, self._rows_before = False, False, 0

    def progress(self) -> dict[str, Any]:
        return super().progress() | {
            "batch": self._rows_per_step,
            "extra_steps": self._extra_steps,
            "is_cut_anew": self._is_cut_anew,
            "has_ended_epoch": self._at_step is not None,
        }

    def save(self, step: int) -> None:
        super().save(step)
        if self._at_step is not None:
            self._random_file(step).write_text(json.dumps(self._at_step))

    def _resumed_loader(self) -> Any:
        """The first call is that of Trainer's loop, which then works out the length of training."""
        loader, args, stage = self._get_loader(), self._trainer.args, self._session.stage
        if self._loader is not None:
            return loader
        assert stage.resumed is not None
        step = stage.resumed.step
        self._measure(loader)
        if args.ignore_data_skip:
            self.epoch = step // self._steps_per_epoch if self._batches else 0
            self._sampler_state.watch(loader)
        else:
            self._sampler_state.load(step)
            self._sampler_state.watch(loader)
            batch = self._saved.get("batch") or stage.saved_record.settings.get(GLOBAL_BATCH)
            self._find_rest(loader, step, int(batch or self._rows_per_step) != self._rows_per_step)
        # After another batch size the run may need one epoch more than Trainer allows for.
        self._first_epoch = self.epoch if self._extra_steps is None else -1
        self._epoch_shift, self._is_resuming = self.epoch - self._first_epoch, True
        self._until_epoch.enter_context(overridden(args, ignore_data_skip=True))
        self._loader = ResumedLoader(loader, self._epoch_shift, self._restore_random_state)
        return self._loader

    def _find_rest(self, loader: Any, step: int, is_new_batch: bool) -> None:
        args, rows_per_batch = self._trainer.args, self._rows_per_step // self._accumulation
        self.epoch, self.rows = self._saved_position(bool(self._batches))
        if "rows" not in self._saved and self._batches and not is_new_batch:
            done = round(saved_state(self._session.checkpoints.path(step))["epoch"] * self._batches)
            self.epoch, self.rows = done // self._batches, done % self._batches * rows_per_batch
        done, odd_rows = divmod(self.rows, rows_per_batch)
        if self.rows and (is_new_batch or odd_rows or self._saved.get("is_cut_anew")):
            self._rest, self._is_cut_anew = self._cut_anew(loader), True
        elif self.rows:
            self._rest = skip_batches(loader, done - done % self._accumulation if self._aligns else done)
        if self._batches and self._rest is not None and not len(self._rest):
            self.epoch, self.rows, self._rest, self._is_cut_anew = self.epoch + 1, 0, None, False
        self._rows_before = self.rows
        if not self._batches or (self._extra_steps is None and not is_new_batch):
            return
        if args.max_steps > 0:
            self._extra_steps = 0
            return
        usual = math.ceil(args.num_train_epochs * self._steps_per_epoch)
        if is_new_batch:
            left = self._steps_per_epoch if self._rest is None else self._steps_in(len(self._rest))
            beyond = math.ceil((args.num_train_epochs - self.epoch - 1) * self._steps_per_epoch)
            self._extra_steps = step + max(left + beyond, 0) - usual
        self._until_begin.enter_context(overridden(args, max_steps=usual + (self._extra_steps or 0)))

    def _methods_for_first_epoch(self) -> dict[str, Any]:
        trainer, found = self._trainer, {"_load_rng_state": lambda _: None}
        if self._rest is None or self._is_cut_anew or not self._aligns:
            return found
        done = self.rows * self._accumulation // self._rows_per_step
        sizes = (self._accumulation, done, self._batches, trainer.num_examples(self._loader))
        return {**found, "get_batch_samples": AlignedBatches(trainer.get_batch_samples, *sizes)}

    @property
    def _aligns(self) -> bool:
        return _RELEASE == (4, 46) and bool(self._batches)

    def _measure(self, loader: Any) -> None:
        self._rows_per_step = global_batch(self._trainer)
        self._batches = len(loader) if has_length(loader) else 0
        self._steps_per_epoch = max(self._steps_in(self._batches), 1) if self._batches else 0

    def _steps_in(self, batches: int) -> int:
        return (math.floor if _MAY_LEAVE_BATCHES_OVER else math.ceil)(batches / self._accumulation)

    def _restore_random_state(self) -> None:
        self._load_random_state(self._start)
        if (path := self._random_file(self._trainer.state.global_step)).exists():
            random_state.restore(self._generators(), json.loads(path.read_bytes()))

    def _random_file(self, step: int) -> Any:
        checkpoints = self._session.checkpoints
        return checkpoints.path(step) / _RANDOM_FILE.format(checkpoints.ranks.rank)

    def _generators(self) -> dict[str, Any]:
        device, found = self._trainer.args.device, random_state.of_process()
        if device.type == "cuda":
            found["device"] = torch.cuda.default_generators[device.index or 0]
        return found
