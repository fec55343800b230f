"""What a sampler or stream has changed in itself since the script made it, as JSON.

That is its generators, its counters, and the lists and arrays that it shuffles in place. Samplers and streams
that it wraps count too.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from hostprep.runtime.adapters.torch import random_state

_DEEPEST = 4
_MOST_BUCKETS = 10_000
_LONGEST = 50_000_000  # beyond that it is data, not an order
_WRAPPED = (torch.utils.data.Sampler, torch.utils.data.IterableDataset)


class ObjectState:
    def __init__(self, root: Any) -> None:
        self._owners = dict(_owners_in(root, "", _DEEPEST))
        self._initial = {path: _baseline(owner[key]) for path, owner, key in self._attributes()}

    def capture(self) -> dict[str, Any]:
        values = {path: owner[key] for path, owner, key in self._attributes()}
        changes = {path: _change(self._initial.get(path), value) for path, value in values.items()}
        return {
            "generators": random_state.capture(random_state.generators_among(values)),
            "changes": {path: change for path, change in changes.items() if change is not None},
        }

    def restore(self, captured: dict[str, Any]) -> None:
        values = {path: owner[key] for path, owner, key in self._attributes()}
        random_state.restore(random_state.generators_among(values), captured["generators"])
        for path, owner, key in self._attributes():
            change, value, initial = captured["changes"].get(path), owner[key], self._initial.get(path)
            if change is None and type(initial) is int:
                change = initial  # a loader may have read ahead since
            if type(change) is int and type(value) is int:
                owner[key] = change
            elif type(change) is not list:
                continue
            elif type(value) is list and type(initial) is list and len(change) == len(initial):
                value[:] = [initial[index] for index in change]
            elif (array := _indices_in(value)) is not None and sorted(change) == sorted(array.tolist()):
                array[:] = change

    def _attributes(self) -> list[tuple[str, dict[Any, Any], Any]]:
        return [(f"{path}{key}", owner, key) for path, owner in self._owners.items() for key in owner]


def _owners_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, dict[Any, Any]]]:
    if not depth or type(value).__module__.startswith("datasets."):  # whose order follows from the epoch
        return
    if not path or isinstance(value, _WRAPPED):
        owner = getattr(value, "__dict__", {})
    elif isinstance(value, (dict, list)) and 0 < len(value) <= _MOST_BUCKETS:
        owner = value if isinstance(value, dict) else dict(enumerate(value))
        if not isinstance(next(iter(owner.values())), (list, numpy.ndarray, *_WRAPPED)):
            return
    else:
        return
    yield path, owner
    for key, inner in owner.items():
        yield from _owners_in(inner, f"{path}{key}.", depth - 1)


def _indices_in(value: Any) -> Any:
    """An array or tensor of whole numbers, as an array that shares its memory."""
    if type(value) is torch.Tensor and value.dtype in (torch.int32, torch.int64) and value.is_cpu:
        value = value.numpy()
    is_order = type(value) is numpy.ndarray and value.ndim == 1 and value.dtype.kind in "iu"
    return value if is_order and len(value) <= _LONGEST and value.flags.writeable else None


def _baseline(value: Any) -> Any:
    if type(value) is list and len(value) <= _LONGEST:
        return list(value)
    if (array := _indices_in(value)) is not None:
        return hex(zlib.crc32(array.tobytes()))
    return value if type(value) is int else None


def _change(initial: Any, value: Any) -> int | list[int] | None:
    """A counter's value, an array's values, or where each item of a list stood at first."""
    if type(value) is list:
        if type(initial) is not list or len(value) != len(initial):
            return None
        before, now = list(map(_identity, initial)), list(map(_identity, value))
        if now == before:
            return None
        places = {item: index for index, item in enumerate(before)}
        return [places[item] for item in now] if places.keys() >= set(now) else None
    if (now_as := _baseline(value)) is None or now_as == initial:
        return None
    return value if type(value) is int else list(value.tolist())


def _identity(item: Any) -> Any:
    return item if type(item) in (int, str) else id(item)
