"""Loads a Trainer's optimizer and schedule so that this launch's settings hold, and not the saved ones."""

from __future__ import annotations

import contextlib
from typing import Any

import transformers.trainer

from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.torch.hyperparameters import Hyperparameters, optimizer_class
from hostprep.runtime.adapters.transformers.structure import has_optimizer_state
from hostprep.runtime.adapters.transformers.trainer_framework import SCHEDULE_ARGUMENTS
from hostprep.runtime.run.record import OPTIMIZER_CLASS, SHAPE_OF_OPTIMIZER
from hostprep.runtime.session import Session


class TrainerOptimizer:
    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer = trainer
        self._session = session
        self._load = trainer._load_optimizer_and_scheduler
        self._fresh: Hyperparameters | None = None
        self._is_loaded = False

    def watching_deepspeed(self) -> contextlib.AbstractContextManager[None]:
        """Its engine loads the optimizer together with the weights."""
        original = transformers.trainer.deepspeed_load_checkpoint

        def load(*positional: Any, **named: Any) -> Any:
            self._record()
            return original(*positional, **named)

        return overridden(transformers.trainer, deepspeed_load_checkpoint=load)

    def load(self, checkpoint: str | None) -> None:
        self._record()
        stage, say = self._session.stage, self._session.reporter.say
        if stage.resumed is None:  # the script's own choice of checkpoint
            self._load(checkpoint)
        elif stage.has_changed(*SHAPE_OF_OPTIMIZER):
            say("WARNING: the saved optimizer's state does not fit the new one, which begins afresh")
        elif not has_optimizer_state(stage.resumed.files):
            say("WARNING: the checkpoint was saved with save_only_model, so the optimizer begins afresh")
        else:
            self._load(checkpoint)
            self._is_loaded = True

    def begin(self, step: int, is_longer: bool) -> None:
        fresh, stage = self._record(), self._session.stage
        self._fresh = None  # auto_find_batch_size may set everything up again
        if stage.resumed is None:
            return
        if stage.resumed.record is None and self._is_loaded:
            stage.saved_record.settings |= fresh.loaded_settings()
            stage.amend({})
        is_changed = stage.has_changed(*SCHEDULE_ARGUMENTS, *fresh.settings(self._trainer.state.max_steps))
        if is_changed or not self._is_loaded or (is_longer and fresh.depend_on_length):
            rate = self._rate()
            fresh.put_in_force(None if self._is_loaded else step)
            if is_longer and step < self._trainer.state.max_steps:
                self._session.reporter.say(
                    f"training on to step {self._trainer.state.max_steps}. The schedule is laid over the new "
                    f"length, so the learning rate goes on from {self._rate():.3g} in place of {rate:.3g}"
                )

    def _record(self) -> Hyperparameters:
        if self._fresh is None:
            trainer = self._trainer
            self._fresh = Hyperparameters([trainer.optimizer], [trainer.lr_scheduler])
            settings = self._fresh.settings(trainer.state.max_steps)
            if not trainer.is_deepspeed_enabled:  # whose class changes with offloading alone
                settings[OPTIMIZER_CLASS] = optimizer_class(trainer.optimizer)
            self._session.stage.amend(settings)
        return self._fresh

    def _rate(self) -> float:
        return float(self._trainer.optimizer.param_groups[0]["lr"])
