"""Loads the optimizers and schedules so that this launch's settings hold, and not the saved ones."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from hostprep.runtime.adapters.bitsandbytes import unmark_loaded_state
from hostprep.runtime.adapters.lightning import parameter_groups
from hostprep.runtime.adapters.lightning.launch import is_a
from hostprep.runtime.adapters.lightning.settings import has_tuned_rate
from hostprep.runtime.adapters.torch.hyperparameters import RATES, SCHEDULER, Hyperparameters, optimizer_class
from hostprep.runtime.run.record import GROUPS, OPTIMIZER_CLASS, SCHEDULE_VALUES, SHAPE_OF_OPTIMIZER
from hostprep.runtime.session import Session


class Optimizers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._shape: dict[str, str] = {}
        self._settings: dict[str, str] = {}

    def note_as_made(self) -> None:
        """Once the strategy has set them up, and before anything is loaded into them."""
        trainer = self._trainer
        self._schedulers = list(trainer.lr_scheduler_configs)
        self._fresh = Hyperparameters(list(trainer.optimizers), self._schedulers)
        parameter_groups.note_as_made(trainer)
        self._group_counts = [len(each.param_groups) for each in trainer.optimizers]
        self._shape = {GROUPS: str(sum(self._group_counts))}
        if not is_a(trainer.strategy, "DeepSpeedStrategy"):  # whose class changes with offloading alone
            self._shape[OPTIMIZER_CLASS] = ", ".join(map(optimizer_class, trainer.optimizers))

    def shape(self) -> dict[str, str]:
        """Empty until they are made."""
        return self._shape

    def settings(self, steps: int) -> dict[str, str]:
        epochs = max(self._trainer.max_epochs, 1)
        self._settings = self._fresh.settings(steps, self._counts(steps, epochs)) | self._shape
        if has_tuned_rate(self._trainer):
            del self._settings[RATES]
            self._settings.pop(SCHEDULE_VALUES, None)
        return self._settings

    def load(self, session: Session, checkpoint: dict[str, Any]) -> None:
        """After `settings`, and once the loop has its counters back."""
        trainer, stage, say = self._trainer, session.stage, session.reporter.say
        if is_unfit := stage.has_changed(*SHAPE_OF_OPTIMIZER):
            say("WARNING: the saved optimizer's state does not fit the new one, which begins afresh")
        elif trainer.strategy.lightning_restore_optimizer:
            trainer.strategy.load_optimizer_state_dict(checkpoint)
            for optimizer in trainer.optimizers:
                unmark_loaded_state(optimizer)
        if is_unfit or stage.has_changed(SCHEDULER):
            with self._groups_as_made():
                self._fresh.put_in_force_at(self._counts(trainer.global_step, trainer.current_epoch))
            return
        for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"]):
            config.scheduler.load_state_dict(state)
        is_longer = stage.saved_record.steps not in (None, stage.record.steps)
        is_longer = is_longer and self._fresh.depend_on_length and not has_tuned_rate(trainer)
        if is_longer or stage.has_changed(*self._settings):
            before = self._rate()
            with self._groups_as_made():
                self._fresh.put_in_force()
            if is_longer and self._rate() != before:
                say(
                    f"the schedule is laid over {stage.record.length}, so the learning rate goes on from "
                    f"{self._rate():.3g} in place of {before:.3g}"
                )

    def _groups_as_made(self) -> AbstractContextManager[None]:
        """A group that a hook has added keeps its saved rate, since the schedule has lowered that already."""
        return parameter_groups.only_first(self._trainer.optimizers, self._group_counts)

    def _counts(self, steps: int, epochs: int) -> list[int]:
        """How often each scheduler steps in that time."""
        return [(steps if each.interval == "step" else epochs) // each.frequency for each in self._schedulers]

    def _rate(self) -> float:
        return float(self._trainer.optimizers[0].param_groups[0]["lr"])
