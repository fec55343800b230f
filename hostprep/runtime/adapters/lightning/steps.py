"""Tells the session of each step, and saves where nothing is half done: between batches or epochs."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from hostprep.runtime.adapters.lightning import position, rank_state, settings
from hostprep.runtime.adapters.lightning.data_order import DataOrder
from hostprep.runtime.adapters.lightning.hooks import wrapped
from hostprep.runtime.adapters.lightning.position import Place
from hostprep.runtime.adapters.lightning.script_files import ScriptFiles
from hostprep.runtime.adapters.torch.weight_copies import unsaved_copy
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.run.weights import Weights
from hostprep.runtime.script_reading import own_methods
from hostprep.runtime.session import Session


class _StopIsUrgentError(BaseException):
    """Not an Exception, which a script's own hook might swallow."""


class Steps:
    def __init__(
        self, trainer: Any, session: Session, framework: Framework, order: DataOrder, files: ScriptFiles
    ) -> None:
        self._trainer, self._session, self._framework = trainer, session, framework
        self._order, self._files = order, files
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._step: int = trainer.global_step
        self._has_just_stepped = True  # and so no gradients are being accumulated
        self._wants_save = False
        self._loss: Any = None
        self._epoch_random: dict[str, Any] = {}  # what on_train_epoch_start drew from
        self._before_validation: tuple[dict[str, Any], dict[str, str]] | None = None  # state and weights

    def attach(self, callback_class: type, stack: contextlib.ExitStack) -> None:
        trainer, reporter = self._trainer, self._session.reporter
        self._session.saves.objection = self._objection_to_extra_saves
        hooks = {
            "__reduce__": lambda _: (callback_class, ()),
            "on_train_batch_start": lambda *_, **__: self._session.forward.begin(),
            "on_train_batch_end": lambda *_, **__: reporter.mark_alive(),
            "on_validation_batch_end": lambda *_, **__: self._end_validation_batch(),
        }
        callback = type("HostprepCallback", (callback_class,), hooks)()
        trainer.callbacks.append(callback)
        stack.callback(lambda: trainer.callbacks.remove(callback) if callback in trainer.callbacks else None)
        # Callbacks get the loss only once it is scaled for fp16.
        stack.enter_context(wrapped(trainer.precision_plugin, pre_backward=self._see_loss))
        stack.enter_context(wrapped(self._epoch_loop, on_advance_end=self._end_batch))
        stack.enter_context(wrapped(self._epoch_loop.val_loop, run=self._validate))
        stack.enter_context(
            wrapped(self._loop, on_advance_start=self._begin_epoch, on_advance_end=self._end_epoch)
        )

    def _objection_to_extra_saves(self) -> str:
        trainer, saving = self._trainer, {"state_dict", "on_save_checkpoint"}
        unsaved = (each for each in trainer.callbacks if not saving & own_methods(each).keys())
        return unsaved_copy(unsaved, trainer.lightning_module) if self._session.saved_step is None else ""

    def _begin_epoch(self, original: Any) -> None:
        self._epoch_random = rank_state.random_numbers(self._trainer)
        original()

    def _see_loss(self, original: Any, loss: Any, module: Any) -> Any:
        self._session.forward.end()
        self._session.see_batch(loss)
        self._loss = loss.detach()
        return original(loss, module)

    def _end_batch(self, original: Any, fetcher: Any) -> None:
        trainer, session = self._trainer, self._session
        self._has_just_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if self._has_just_stepped:
            last = settings.last_step(trainer, self._epoch_loop.batch_progress.current.completed)
            self._wants_save |= session.end_step(self._step, last)
            if self._loss is not None:  # which Lightning has divided
                session.see_loss(float(self._loss.float().mean()) * trainer.accumulate_grad_batches)
        try:
            original(fetcher)
        except _StopIsUrgentError:
            assert self._before_validation is not None
            session.reporter.say("leaving the validation unfinished, in order to save in time")
            session.is_stopping = trainer.training = True
            self._save("before validation", self._before_validation[0])
            raise
        self._before_validation = None
        if self._is_due and self._has_just_stepped and not self._epoch_loop.done:
            self._save("between batches")

    def _end_epoch(self, original: Any) -> None:
        session, epoch_loop = self._session, self._epoch_loop
        is_cut_short = epoch_loop.done and not epoch_loop._num_ready_batches_reached()
        with session.reporter.during("start"):  # its hooks may evaluate
            original()
        self._step = self._trainer.global_step
        saves = self._framework.saves or session.config.job.save_every or session.saved_step is not None
        if self._step and (self._is_due or (saves and self._has_ended)):
            self._save("cut short" if is_cut_short else "between epochs")

    @property
    def _is_due(self) -> bool:
        return self._wants_save or self._files.asks_for_save

    @property
    def _has_ended(self) -> bool:
        """As the loop's `done`, which would log its reason once more."""
        trainer = self._trainer
        limits = ((trainer.global_step, trainer.max_steps), (trainer.current_epoch, trainer.max_epochs))
        has_stopped = trainer.should_stop and self._loop._can_stop_early
        return bool(has_stopped or any(0 <= limit <= count for count, limit in limits))

    def _validate(self, original: Any) -> Any:
        trainer = self._trainer
        with self._session.reporter.during("start"):
            if self._has_just_stepped and self._can_vote_after_each_batch():
                self._before_validation = rank_state.capture(trainer), Weights(self._framework).digests()
            return original()

    def _can_vote_after_each_batch(self) -> bool:
        """Only if each rank has as many. Before the first validation, that may not be known."""
        ranks = self._session.checkpoints.ranks
        counts = set(ranks.gather(sum(self._trainer.num_val_batches)))
        return ranks.size == 1 or (len(counts) == 1 and 0 < min(counts) < math.inf)

    def _end_validation_batch(self) -> None:
        session = self._session
        session.reporter.mark_alive()
        if self._before_validation and session.must_cut_evaluation_short():
            # A callback may have swapped in averaged weights for the validation.
            is_as_trained = Weights(self._framework).digests() == self._before_validation[1]
            if all(session.checkpoints.ranks.gather(is_as_trained)):
                raise _StopIsUrgentError
            self._before_validation = None

    def _save(self, place: Place, state: dict[str, Any] | None = None) -> None:
        trainer, session, step = self._trainer, self._session, self._step
        best, folder = None, session.checkpoints.path(step)

        def write() -> None:
            folder.mkdir(exist_ok=True)
            with session.saves.deferring():
                position.save(
                    trainer, session, self._order, place, own | {"epoch_random": self._epoch_random}, folder
                )
                self._files.write(step)

        self._wants_save = False
        if session.before_save(
            step, self._files.asks_for_save or (self._has_ended and self._framework.saves)
        ):
            own = state or rank_state.capture(trainer)
            is_written = session.saves.attempt(write)
            best = self._files.describe(step) if is_written else None
            # A save's hooks may draw some, and a save by time must leave no trace in the run.
            rank_state.restore_random_numbers(trainer, own["random"])
            if not is_written:
                return
        session.after_save(step, best, {"epoch": trainer.current_epoch})
