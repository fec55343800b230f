"""What a Trainer's callbacks carry over a resume, such as the patience that early stopping has left."""

from __future__ import annotations

from typing import Any

import transformers
from transformers.trainer_callback import EarlyStoppingCallback

from hostprep.runtime.versions import release_of

# Earlier ones store no state, or that of the start of training.
_TRAINER_STORES_THEM = release_of(transformers.__version__) >= (4, 46)


def progress(trainer: Any) -> dict[str, Any]:
    """For the manifest, in the form that later releases give to trainer_state.json."""
    if _TRAINER_STORES_THEM:
        return {}
    states = {"TrainerControl": {"args": {"should_training_stop": trainer.control.should_training_stop}}}
    for callback in trainer.callback_handler.callbacks:
        if issubclass(type(callback), getattr(transformers.trainer_callback, "ExportableState", ())):
            states[type(callback).__name__] = {"attributes": callback.state().get("attributes", {})}
        elif isinstance(callback, EarlyStoppingCallback):
            patience = {"early_stopping_patience_counter": callback.early_stopping_patience_counter}
            states[type(callback).__name__] = {"attributes": patience}
    return {"callbacks": states}


def restore(trainer: Any, saved: dict[str, Any], progress: dict[str, Any]) -> None:
    states = _states(saved, progress)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(own := states.get(type(callback).__name__), dict):
            vars(callback).update(own.get("attributes", {}))


def was_stopped(saved: dict[str, Any], progress: dict[str, Any]) -> bool:
    control = _states(saved, progress).get("TrainerControl", {})
    return bool(control.get("args", {}).get("should_training_stop"))


def _states(saved: dict[str, Any], progress: dict[str, Any]) -> dict[str, Any]:
    return progress.get("callbacks") or saved.get("stateful_callbacks") or {}
