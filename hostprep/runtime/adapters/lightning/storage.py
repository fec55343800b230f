"""Writes and reads what Lightning itself puts into a checkpoint: weights, optimizers, callbacks, counters."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hostprep.runtime.adapters.lightning import layout
from hostprep.runtime.adapters.lightning.later_files import LaterFiles
from hostprep.runtime.adapters.patching import overridden


def has_own_format(strategy: Any) -> bool:
    """As DeepSpeed and FSDP have. With the others, each rank holds the whole state."""
    owner = next(kind for kind in type(strategy).__mro__ if "save_checkpoint" in vars(kind))
    return owner.__name__ != "Strategy"


def write(
    trainer: Any, folder: Path, is_writer: bool, just_saved: list[Path], later: LaterFiles
) -> Path | None:
    """On every rank. Returns the one of the script's files that serves as the checkpoint's own, if any."""
    strategy = trainer.strategy
    whole = trainer._checkpoint_connector.dump_checkpoint(False)
    if has_own_format(strategy):
        with overridden(strategy, _checkpoint_io=None):  # the script's may write later, or elsewhere
            strategy.save_checkpoint(whole, str(folder / layout.MODEL))
        strategy.barrier()
        return None
    if not is_writer:
        return None
    for path in just_saved:
        if "state_dict" in (same := _same_entries(path, whole, later)):
            later.link(path, folder / layout.MODEL)
            changed = {key: value for key, value in whole.items() if key not in same}
            torch.save({"same": same, "changed": changed}, folder / layout.CHANGES)
            return path
    torch.save(whole, folder / layout.MODEL)
    return None


def read(strategy: Any, folder: Path) -> dict[str, Any]:
    """A strategy with a format of its own loads the weights and the optimizers as it reads."""
    if has_own_format(strategy):
        load = type(strategy).load_checkpoint
        trust = {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
        return dict(load(strategy, str(folder / layout.MODEL), **trust))
    whole: dict[str, Any] = load_file(folder / layout.MODEL)
    if not (folder / layout.CHANGES).exists():
        return whole
    changes = load_file(folder / layout.CHANGES)
    return {**{key: whole[key] for key in changes["same"]}, **changes["changed"]}


def load_file(path: Path, **options: Any) -> Any:
    """The job wrote it itself, and hyperparameters may be objects of any class."""
    return torch.load(str(path), map_location="cpu", weights_only=False, **options)


def _same_entries(path: Path, whole: dict[str, Any], later: LaterFiles) -> list[str]:
    """Hooks that ran since the script saved may have changed anything, as a moving average does."""
    try:
        saved = later.content(path) or load_file(path, mmap=True)
        return [key for key in whole if key in saved and _is_same(saved[key], whole[key])]
    except Exception:  # a file that cannot be compared is merely not reused
        return []


def _is_same(saved: Any, now: Any) -> bool:
    if type(saved) is not type(now):
        return False
    if isinstance(now, torch.Tensor):
        return bool(saved.dtype == now.dtype and torch.equal(saved, now.cpu()))
    if isinstance(now, Mapping):
        return list(saved) == list(now) and all(_is_same(saved[key], now[key]) for key in now)
    if isinstance(now, (list, tuple)):
        return len(saved) == len(now) and all(map(_is_same, saved, now))
    return now is None or (isinstance(now, (int, float, str)) and saved == now)
