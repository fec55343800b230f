"""Ties one train() call of a Trainer to a session."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import TrainerCallback

from hostprep.runtime.adapters.bitsandbytes import unmark_loaded_state
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.transformers import callback_states
from hostprep.runtime.adapters.transformers.optimizer import TrainerOptimizer
from hostprep.runtime.adapters.transformers.position import TrainerPosition
from hostprep.runtime.adapters.transformers.saves import TrainerSaves
from hostprep.runtime.adapters.transformers.structure import saved_state
from hostprep.runtime.session import Session


class _StopIsUrgentError(BaseException):
    """Not an Exception, which a script's own evaluate() might swallow."""


class HostprepCallback(TrainerCallback):  # type: ignore[misc]
    """Added last, so that it sees what the script's own callbacks have decided."""

    def __init__(self, trainer: Any, session: Session, position: TrainerPosition) -> None:
        self._trainer = trainer
        self._session = session
        self._saves = TrainerSaves(trainer, session, position)
        self._evaluate = trainer.evaluate
        self._training_step = trainer.training_step
        self._backward = trainer.accelerator.backward
        self._position = position
        self._optimizer = TrainerOptimizer(trainer, session)
        self._is_evaluating = self._has_seen_loss = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        replacements = {
            "_load_optimizer_and_scheduler": self._optimizer.load,
            "evaluate": self._evaluate_until_urgent_stop,
            "training_step": self._train_and_see_loss,
        }
        timed = {"backward": self._end_forward} if self._session.forward.is_on else {}
        trainer.add_callback(self)
        try:
            with (
                overridden(trainer, **replacements),
                # The session prunes instead, and a resume needs the optimizer.
                overridden(trainer.args, save_total_limit=None, save_only_model=False),
                overridden(trainer.accelerator, **timed),
                self._optimizer.watching_deepspeed(),
                self._position.attached(),
                self._saves.attached(),
            ):
                yield
        finally:
            trainer.remove_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        unmark_loaded_state(self._trainer.optimizer)
        self._position.begin(train_dataloader)
        saved = {}
        if sealed := self._session.stage.resumed:
            saved = saved_state(self._session.checkpoints.path(sealed.step))
            callback_states.restore(self._trainer, saved, sealed.progress or {})
        self._optimizer.begin(state.global_step, saved.get("max_steps") != state.max_steps)
        has_ended = bool(saved) and self._had_ended(state, saved)
        self._session.begin(state.global_step, state.max_steps, has_ended)
        if has_ended:
            self._position.skip_training()
            control.should_training_stop = True
            self._session.reporter.say(f"training had ended at step {state.global_step}; running the rest")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saves.begin_step()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.reporter.mark_alive()
        if self._is_evaluating and self._session.must_cut_evaluation_short():
            raise _StopIsUrgentError

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._has_seen_loss:
            self._session.reporter.warn_once(
                "this trainer does not call training_step(), so a loss that is not finite goes unnoticed, "
                "and good checkpoints may be pruned in favour of bad ones"
            )
        is_last_of_epoch = self._position.step_ended(state)
        self._saves.is_wanted = self._session.end_step(state.global_step, state.max_steps)
        if state.global_step >= state.max_steps and args.save_strategy == "steps":
            self._saves.is_wanted = True  # 4.40 would leave the last steps out of every checkpoint
        # At the end of an epoch the save waits for on_epoch_end, so that its evaluation is not skipped.
        if not is_last_of_epoch:
            self._saves.allow_asking(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.end_epoch(control)
        self._saves.allow_asking(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if isinstance(loss := logs.get("loss"), float):
            self._session.see_loss(loss)
        self._saves.ask_if_wanted(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saves.ask_if_wanted(control)

    def _had_ended(self, state: Any, saved: dict[str, Any]) -> bool:
        stage = self._session.stage
        progress = (stage.resumed and stage.resumed.progress) or {}
        was_stopped = callback_states.was_stopped(saved, progress)
        # A script may also end training because it has caught a SIGTERM.
        has_stopped_early = was_stopped and not progress.get("is_for_stop")
        is_to_go_on = saved.get("max_steps") != state.max_steps or stage.may_train_on
        return bool(state.global_step >= state.max_steps or (has_stopped_early and not is_to_go_on))

    def _train_and_see_loss(self, *positional: Any, **named: Any) -> Any:
        """What Trainer logs will not do: it puts an average in place of a loss that is not finite."""
        self._position.begin_batch()
        self._session.forward.begin()
        loss = self._training_step(*positional, **named)
        self._session.see_batch(loss)
        self._has_seen_loss = True
        return loss

    def _end_forward(self, *positional: Any, **named: Any) -> Any:
        self._session.forward.end()
        return self._backward(*positional, **named)

    def _evaluate_until_urgent_stop(self, *positional: Any, **named: Any) -> Any:
        trainer, was_evaluating = self._trainer, self._is_evaluating
        # Only one that Trainer has scheduled is known to come between two steps.
        self._is_evaluating = was_evaluating or trainer.control.should_evaluate
        try:
            with self._session.reporter.during("start"):
                return self._evaluate(*positional, **named)
        except _StopIsUrgentError:
            self._session.reporter.say("leaving the evaluation unfinished, in order to save in time")
            self._session.is_stopping = True
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
            raise
        finally:
            self._is_evaluating = was_evaluating
