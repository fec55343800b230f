"""A Trainer's saves within a session: `_save_checkpoint()`, and then its callbacks' `on_save`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hostprep.protocol.checkpoint_folder import step_of
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.torch import random_state
from hostprep.runtime.adapters.transformers import callback_states, save_hooks
from hostprep.runtime.adapters.transformers.position import TrainerPosition
from hostprep.runtime.adapters.transformers.structure import structural_problem
from hostprep.runtime.background import script_code
from hostprep.runtime.session import Session


class TrainerSaves:
    def __init__(self, trainer: Any, session: Session, position: TrainerPosition) -> None:
        self.is_wanted = False  # by the session
        self._trainer, self._session, self._position = trainer, session, position
        self._save_checkpoint, self._on_save = trainer._save_checkpoint, trainer.callback_handler.on_save
        self._on_train_end = trainer.callback_handler.on_train_end
        self._may_ask = self._is_unasked = self._has_seen_save = self._is_left_out = False
        self._after_writing = contextlib.ExitStack()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        session = self._session
        session.saves.objection = lambda: save_hooks.objection(self._trainer, session.saved_step is not None)
        with (
            overridden(self._trainer, _save_checkpoint=self._save_once, hostprep_writing=self._writing),
            overridden(
                self._trainer.callback_handler, on_save=self._call_back_and_seal, on_train_end=self._end
            ),
        ):
            yield

    def begin_step(self) -> None:
        self.is_wanted = self._may_ask = self._is_unasked = False

    def allow_asking(self, control: Any) -> None:
        self._may_ask = True
        self.ask_if_wanted(control)

    def ask_if_wanted(self, control: Any) -> None:
        """An extra save waits for the log and the evaluation, whose callbacks may ask for the script's."""
        session = self._session
        if not (self.is_wanted and self._may_ask) or control.should_save:
            return
        is_extra = session.is_extra_save(False) and not session.is_near_end(self._trainer.state.global_step)
        if not (is_extra and (control.should_log or control.should_evaluate)):
            self._is_unasked = control.should_save = True

    def _save_once(self, *positional: Any, **named: Any) -> None:
        trainer, session, step = self._trainer, self._session, self._trainer.state.global_step
        self._has_seen_save = True
        if self._is_unasked:
            named.pop("metrics", None)  # before 4.47 it would compete with the script's own to be the best
        strategy, state = trainer.args.save_strategy, trainer.state
        is_best = strategy == "best" and getattr(state, "best_global_step", step) == step
        is_last = strategy == "steps" and step >= state.max_steps
        script_wants_it = is_best or is_last or not self._is_unasked
        # Trainer takes any checkpoint at the best evaluation's step for the best, so this one waits a step.
        could_be_best = strategy != "no" and getattr(state, "best_global_step", None) == step
        self._is_left_out = could_be_best and session.is_extra_save(script_wants_it)
        if self._is_left_out or not session.before_save(step, script_wants_it):
            return
        if could_be_best and not script_wants_it:  # for a stop or `every`, which cannot wait
            state.best_global_step = step_of(Path(state.best_model_checkpoint or ""))

        def write() -> None:
            with self._without_a_trace(), self._after_writing:
                self._save_checkpoint(*positional, **named)

        self._is_left_out = not session.saves.attempt(write)
        if not self._is_left_out:
            session.saves.end_writing()
            self._position.save(step)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        trainer, saves = self._trainer, self._session.saves
        # The upload begins within the save, and takes other ranks' files too.
        with contextlib.nullcontext() if trainer.args.push_to_hub else saves.deferring():
            yield
        # Otherwise a subclass may be calling this on the first rank alone.
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            saves.end_writing()
        self._after_writing.enter_context(script_code.watched())

    def _call_back_and_seal(self, args: Any, state: Any, control: Any, **named: Any) -> Any:
        """The script's callbacks come first, since they may change the checkpoint."""
        session, controls = self._session, [control]

        def call_back() -> None:
            with self._without_a_trace(), self._only_callbacks_with_state(), script_code.watched():
                controls.append(self._on_save(args, state, control, **named))

        if not self._is_left_out and session.saves.attempt(call_back):
            self._seal(args, state)
        control.should_save = self.is_wanted = self._is_unasked = self._is_left_out = False
        return controls[-1]

    def _end(self, *positional: Any, **named: Any) -> Any:
        self._session.before_scripts_end()
        return self._on_train_end(*positional, **named)

    @contextlib.contextmanager
    def _without_a_trace(self) -> Iterator[None]:
        """For an extra save, which comes by the clock."""
        args, is_extra = self._trainer.args, self._session.saves.is_in_extra_save
        generators = random_state.of_process() if is_extra else {}
        if is_extra and args.device.type == "cuda":
            generators["device"] = torch.cuda.default_generators[args.device.index or 0]
        before = random_state.capture(generators)
        try:
            with overridden(args, **({"push_to_hub": False} if is_extra else {})):
                yield
        finally:
            random_state.restore(generators, before)

    def _only_callbacks_with_state(self) -> contextlib.AbstractContextManager[None]:
        handler = self._trainer.callback_handler
        if not self._session.saves.is_in_extra_save:
            return contextlib.nullcontext()
        return overridden(handler, callbacks=list(filter(save_hooks.keeps_state, handler.callbacks)))

    def _seal(self, args: Any, state: Any) -> None:
        session, step = self._session, state.global_step
        if not self._has_seen_save:
            session.reporter.warn_once(
                "this trainer does not save through _save_checkpoint(), so disk space is not checked first, "
                "and a save that is cut short may be taken for a whole one"
            )
        if not session.checkpoints.is_shared and args.local_process_index == 0 and self._has_seen_save:
            session.when_written(step, lambda: self._check_own_part(step))
        best = step_of(Path(state.best_model_checkpoint or ""))
        session.after_save(step, best, self._position.progress() | callback_states.progress(self._trainer))

    def _check_own_part(self, step: int) -> None:
        """Whatever a library leaves out on this node should be known now, and not at the first restart."""
        checkpoints = self._session.checkpoints
        if problem := structural_problem(path := checkpoints.path(step), step, checkpoints.sharers):
            self._session.reporter.say(
                f"WARNING: {path} may not resume here ({problem}); use a shared folder"
            )
