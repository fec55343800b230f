"""What shapes a fit(), for the run's record."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from hostprep.runtime.adapters.lightning.launch import is_a
from hostprep.runtime.adapters.torch.random_state import seed_setting
from hostprep.runtime.run.data_reading import summarize
from hostprep.runtime.run.data_summary import DataSummary
from hostprep.runtime.run.record import GLOBAL_BATCH

_OF_TRAINER = ("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "overfit_batches")
# Scripts save all their arguments as hyperparameters. Those with such a word in their name leave training as
# it is, or are compared by what comes of them: the length, the global batch, the seed and the schedule.
_NOT_OF_TRAINING = re.compile(
    r"^_|(^|[_.])(log|logging|logger|verbose|debug|print|progress|profil\w+|wandb|plot|save|ckpt|checkpoints?"
    r"|checkpointing|resume|every|interval|freq|patience|val|valid|validation|eval|test|predict|sanity|dir"
    r"|path|id|version|time|timestamp|port|workers?|threads|pin|prefetch|cache|download|compile|devices?|gpus?"
    r"|nodes?|world|local|precision|amp|b?fp?16|epochs?|steps?|iters?|iterations|t_max|batch(size|es)?|bs"
    r"|accum\w*|seed)($|[_.])",
    re.IGNORECASE,
)
_OF_TRAINING = re.compile(
    r"warm_?up|decay|anneal|ramp|freeze|drop_?(path|out)|mask|diffusion|time_?steps", re.IGNORECASE
)
_TEXT_OF_TRAINING = re.compile(r"loss|criterion|objective|activation|optim|schedul|norm|pool", re.IGNORECASE)
_MOST_HYPERPARAMETERS = 500  # beyond that it is a table, such as a vocabulary
_RATE = re.compile(r"(^|[_.])(lr|learning_rate)$")


def of_script(trainer: Any) -> dict[str, str]:
    found = {name: _text(getattr(trainer, name)) for name in _OF_TRAINER} | seed_setting()
    if isinstance(trainer.limit_train_batches, float):  # 1.0 is all batches, and 1 is one
        found["limit_train_batches"] = f"{trainer.limit_train_batches * 100:g}%"
    for owner, holder in (("model", trainer.lightning_module), ("data module", trainer.datamodule)):
        for name, value in _shaping(getattr(holder, "hparams", None) or {}).items():
            if not (has_tuned_rate(trainer) and _RATE.search(name)):
                found[f"{owner}'s {name}"] = value
    return found


def has_tuned_rate(trainer: Any) -> bool:
    """Then each launch may find another, and the checkpoint's holds."""
    return "LearningRateFinder" in getattr(trainer, "hostprep_finders", ())


def of_loaders(trainer: Any) -> dict[str, str]:
    found = {GLOBAL_BATCH: str(rows_in_batch(trainer) * trainer.accumulate_grad_batches)}
    for number, loader in enumerate(_train_loaders(trainer)[1:], 2):
        rows = getattr(loader, "dataset", loader)
        found[f"data loader {number}"] = f"{len(rows):,} rows" if hasattr(rows, "__len__") else "a stream"
    return found


def rows_in_batch(trainer: Any) -> int:
    """On all ranks together. A batch counts as one row where the loader does not say."""
    first = next(iter(_train_loaders(trainer)), None)
    sizes = (getattr(holder, "batch_size", None) for holder in (first, getattr(first, "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), 1) * int(trainer.world_size)


def data_summary(trainer: Any) -> DataSummary | None:
    """None while it is still up to a hook to make the loader."""
    loop = trainer.fit_loop
    given, held_out = loop._data_source.instance, loop.epoch_loop.val_loop._data_source.instance
    loaders = [given] if isinstance(given, DataLoader) else _train_loaders(trainer)
    if not loaders:
        return None
    held_out = held_out.dataset if isinstance(held_out, DataLoader) else None
    return summarize(getattr(loaders[0], "dataset", loaders[0]), held_out)


def length(trainer: Any) -> str:
    limits = [f"{trainer.max_steps} steps"] if trainer.max_steps >= 0 else []
    limits += [f"{trainer.max_epochs} epochs"] if trainer.max_epochs >= 0 else []
    timers = (getattr(each, "_duration", None) for each in trainer.callbacks if is_a(each, "Timer"))
    return " or ".join([*limits, *(f"{seconds:g} seconds" for seconds in timers if seconds)]) or "no limit"


def planned_steps(trainer: Any) -> int | None:
    """With manual optimization, as if each batch were a step."""
    return _least(
        trainer, _steps_in_epoch(trainer) * trainer.max_epochs if trainer.max_epochs > 0 else math.inf
    )


def last_step(trainer: Any, batches_done: int) -> int | None:
    """As it looks now, with that many batches of the current epoch done."""
    if trainer.max_epochs < 0 or math.isinf(trainer.num_training_batches):
        return _least(trainer, math.inf)
    left = (trainer.max_epochs - trainer.current_epoch) * _steps_in_epoch(trainer)
    left -= math.ceil(batches_done / trainer.accumulate_grad_batches)
    if not trainer.lightning_module.automatic_optimization:  # where each optimizer's step counts
        batches = trainer.fit_loop.total_batch_idx + 1
        left *= trainer.global_step / batches if batches else len(trainer.optimizers)
    return _least(trainer, trainer.global_step + max(left, 0))


def _least(trainer: Any, steps: float) -> int | None:
    steps = min(steps, trainer.max_steps) if trainer.max_steps >= 0 else steps
    return round(steps) if math.isfinite(steps) else None


def _steps_in_epoch(trainer: Any) -> float:
    steps = trainer.num_training_batches / trainer.accumulate_grad_batches
    return math.ceil(steps) if math.isfinite(steps) else math.inf


def _train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _shaping(values: Any, prefix: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for key in list(values) if len(values) <= _MOST_HYPERPARAMETERS else ():
        if _NOT_OF_TRAINING.search(name := f"{prefix}{key}") and not _OF_TRAINING.search(name):
            continue
        try:
            value = values[key]
        except Exception:  # OmegaConf's, for one that is missing or cannot be resolved
            continue
        if is_a(value, "Namespace") or dataclasses.is_dataclass(type(value)):
            value = getattr(value, "__dict__", {})
        if isinstance(value, Mapping):
            found |= _shaping(value, f"{name}.")
        elif type(value) in (int, float, bool) or (type(value) is str and _TEXT_OF_TRAINING.search(str(key))):
            found[name] = _text(value)
    return found


def _text(value: Any) -> str:
    value = getattr(value, "value", value)
    return "none" if value is None else f"{value:.12g}" if type(value) in (int, float) else str(value)
