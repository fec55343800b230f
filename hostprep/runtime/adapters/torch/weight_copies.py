"""Finds a callback that holds weights of its own, as one for a moving average does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hostprep.runtime.script_reading import own_methods

_DEPTH = 3


def unsaved_copy(callbacks: Iterable[Any], model: Any) -> str:
    """Why a resume would differ from a fresh start, given the callbacks that save no state."""
    weights = list(model.parameters())
    shapes, own = {weight.shape for weight in weights if weight.numel() > 1}, set(map(id, weights))
    for callback in filter(own_methods, callbacks):
        if any(each.shape in shapes and id(each) not in own for each in _tensors_in(callback, _DEPTH)):
            return f"{type(callback).__name__} holds a copy of the weights that a resume would lose"
    return ""


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif depth:
        # A callback may keep the trainer, which has the optimizer and any reference model.
        held = (
            value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
        )
        if hasattr(value, "__dict__") and not hasattr(value, "train") and not hasattr(value, "fit"):
            held = [*held, *vars(value).values()]
        for each in held:
            yield from _tensors_in(each, depth - 1)
