"""Steps around what would keep a Trainer from going on from a sealed checkpoint with this launch's batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers.trainer_callback import TrainerState

from hostprep.protocol.checkpoint_folder import step_of
from hostprep.runtime.adapters.accelerate.loadable import loadable_state
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.transformers.position import TrainerPosition
from hostprep.runtime.run.record import GLOBAL_BATCH
from hostprep.runtime.session import Session


class SmallerBatchError(Exception):
    """auto_find_batch_size would begin again where this train() began, and save over later checkpoints."""

    def __init__(self, size: int) -> None:
        self.size = size


@contextlib.contextmanager
def loading(
    trainer: Any, session: Session, position: TrainerPosition, start: str | None, batch_size: int | None
) -> Iterator[None]:
    """`batch_size` is that of a SmallerBatchError."""
    sealed = session.stage.resumed
    with contextlib.ExitStack() as stack:
        if trainer.args.auto_find_batch_size:
            stack.enter_context(_no_second_try_after_a_save(trainer, session))
        if start:
            stack.enter_context(loadable_state())
        if start and sealed:
            stack.enter_context(_amended_state(trainer, session, position, Path(start), batch_size))
        if not start or (sealed and sealed.record):
            # From 4.52 on it loads nothing with a torch below 2.6, where a stranger's file could run code.
            # These files are the run's own.
            stack.enter_context(overridden(transformers.trainer, check_torch_load_is_safe=lambda: None))
        yield


def _no_second_try_after_a_save(trainer: Any, session: Session) -> contextlib.AbstractContextManager[None]:
    original, has_tried = trainer._inner_training_loop, False

    @functools.wraps(original)
    def loop(batch_size: int, *more: Any, **named: Any) -> Any:
        nonlocal has_tried
        if has_tried and session.saved_step is not None:
            raise SmallerBatchError(batch_size)
        has_tried = True
        return original(batch_size, *more, **named)

    return overridden(trainer, _inner_training_loop=loop)


@contextlib.contextmanager
def _amended_state(
    trainer: Any, session: Session, position: TrainerPosition, start: Path, batch_size: int | None
) -> Iterator[None]:
    """Before 5.2, Trainer takes the batch size from the saved state, whatever the arguments say."""
    args, original = trainer.args, vars(TrainerState)["load_from_json"]
    keeps_found_size = args.auto_find_batch_size and not session.stage.has_changed(GLOBAL_BATCH)
    stated = args.train_batch_size

    def load(kind: type, json_path: str) -> Any:
        state = original.__func__(kind, json_path)
        if Path(json_path).parent == start:
            found = min(state.train_batch_size or stated, stated) if keeps_found_size else stated
            state.train_batch_size = batch_size or found
            # The node that saved it may have its output folder elsewhere.
            if best := step_of(Path(state.best_model_checkpoint or "")):
                own = session.checkpoints.path(best)
                if own.is_dir() and own != Path(state.best_model_checkpoint).resolve():
                    state.best_model_checkpoint = str(own)
            position.state_loaded(state)
        return state

    TrainerState.load_from_json = classmethod(load)
    try:
        yield
    finally:
        TrainerState.load_from_json = original
