"""The place in the data from transformers 5.3 on, where Trainer runs each epoch through a method."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import transformers.trainer

from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.transformers.position import TrainerPosition

METHODS = ("set_initial_training_values", "_init_training_state", "_run_epoch")


class EpochPosition(TrainerPosition):
    _is_shifted = False  # from the place that Trainer would work out

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        self._original = {name: getattr(trainer, name) for name in METHODS}
        own = dict(zip(METHODS, (self._plan, self._load_state, self._run_epoch)))
        owner, name = trainer, "get_resumed_dataloader"
        if not hasattr(owner, name):
            owner, name = transformers.trainer, "skip_first_batches"
        self._skip = getattr(owner, name)
        with (
            # The last, to undo `skip_training`.
            overridden(trainer, **own, get_batch_samples=trainer.get_batch_samples),
            overridden(owner, **{name: self._skip_batches}),
        ):
            yield

    def skip_training(self) -> None:
        self._trainer.get_batch_samples = lambda *_, **__: ([], None)

    def step_ended(self, state: Any) -> bool:
        self.rows += self._rows_per_step
        is_last = float(state.epoch).is_integer()
        if is_last and self._steps_per_epoch:
            self.epoch, self.rows = self.epoch + 1, 0
        return is_last

    def _plan(self, args: Any, loader: Any) -> tuple[Any, ...]:
        values = self._original["set_initial_training_values"](args, loader)
        epochs, per_epoch, examples, samples, batch, batches, max_steps = values
        accumulation, sealed = args.gradient_accumulation_steps, self._session.stage.resumed
        if self._trainer.accelerator.split_batches:
            batch //= args.world_size
        has_length = epochs < 2**62
        self._rows_per_step, self._steps_per_epoch = batch, per_epoch if has_length else 0
        self._is_shifted, self._rest = False, None
        if sealed is not None and not args.ignore_data_skip:
            self._sampler_state.load(sealed.step)
        self._sampler_state.watch(loader)
        if sealed is None or args.ignore_data_skip:
            return tuple(values)
        self.epoch, self.rows = self._saved_position(has_length)
        usual_epoch, usual_steps = divmod(sealed.step, per_epoch) if has_length else (0, sealed.step)
        self._is_shifted = (self.epoch, self.rows) != (usual_epoch, usual_steps * batch)
        if not self._is_shifted:
            return tuple(values)

        steps_left = per_epoch
        if self.rows:
            self._rest = self._cut_anew(loader)
            if has_length and not (steps_left := math.ceil(len(self._rest) / accumulation)):
                self.epoch, self.rows, self._rest, steps_left = self.epoch + 1, 0, None, per_epoch
        if has_length and args.max_steps > 0:
            epochs = self.epoch + 1 + math.ceil(max(max_steps - sealed.step - steps_left, 0) / per_epoch)
        elif has_length:
            beyond = math.ceil((args.num_train_epochs - self.epoch - 1) * per_epoch)
            max_steps = sealed.step + max(steps_left + beyond, 0)
        return epochs, per_epoch, examples, samples, batch, batches, max_steps

    def _load_state(self, max_steps: int, *more: Any) -> tuple[int, int]:
        epoch, batches = self._original["_init_training_state"](max_steps, *more)
        args = self._trainer.args
        if self._session.stage.resumed:
            self._trainer.state.compute_steps(args, max_steps)  # or the saved intervals would hold
        if self._is_shifted:
            # Any whole number of steps will do, since `_run_epoch` says where the epoch ends.
            steps = max(self.rows // self._rows_per_step, 1) if self._rest is not None else 0
            return self.epoch, steps * args.gradient_accumulation_steps
        self.epoch, self.rows = epoch, batches // args.gradient_accumulation_steps * self._rows_per_step
        return epoch, batches

    def _run_epoch(self, **named: Any) -> None:
        accumulation = self._trainer.args.gradient_accumulation_steps
        if named["epoch"] > self.epoch:
            self.epoch, self.rows = named["epoch"], 0
        if self._rest is not None and self._steps_per_epoch:
            batches = named["steps_in_epoch"] = named["steps_trained_in_current_epoch"] + len(self._rest)
            named["num_update_steps_per_epoch"] = math.ceil(batches / accumulation)
        elif self._rest is not None:
            named["num_update_steps_per_epoch"] += named["steps_trained_in_current_epoch"]
            named["steps_in_epoch"] = named["num_update_steps_per_epoch"] * accumulation
        if self._start and named["epoch"] == named["epochs_trained"] and not self.rows:
            self._trainer._load_rng_state(self._start)  # before a stream's state is noted, and not only after
        with self._sampler_state.epoch():
            self._original["_run_epoch"](**named)
        self._rest = None

    def _skip_batches(self, loader: Any, count: int) -> Any:
        return self._skip(loader, count) if self._rest is None else self._rest
