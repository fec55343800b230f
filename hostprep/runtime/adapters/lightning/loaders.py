"""What can be told of whatever a script gives Lightning as a data loader."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset

from hostprep.runtime.adapters.torch.random_state import generators_among

_VALUES_CHECKED = 4096  # of each tensor


def is_stream(loader: Any) -> bool:
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def begins_pass(loader: Any, index: int) -> bool:
    """Whether it starts over at that batch. With persistent workers, its iterator stays the same object."""
    return bool(getattr(loader, "persistent_workers", False) and not is_stream(loader)) and not index % len(
        loader
    )


def sources(loader: Any) -> list[Any]:
    """The objects whose attributes may decide the next epoch's batches. Always as many, in the same order."""
    dataset, batches = getattr(loader, "dataset", loader), getattr(loader, "batch_sampler", None)
    sampler = getattr(batches, "sampler", getattr(loader, "sampler", None))
    # On several ranks, Lightning wraps a sampler that it does not know.
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    rows = dataset if is_stream(loader) else _generators_of(dataset)
    return [_generators_of(loader), batches, inner, rows]


def checksum(batch: Any, so_far: int = 0) -> int:
    if isinstance(batch, (Mapping, list, tuple)):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            so_far = checksum(item, so_far)
    elif isinstance(batch, (torch.Tensor, numpy.ndarray)):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # sparse, or not of numbers
            values = batch.reshape(-1)
            values = values[:: len(values) // _VALUES_CHECKED + 1]
            if isinstance(values, torch.Tensor):
                values = values.detach().cpu().double().numpy()
            so_far = zlib.crc32(values.astype(float).tobytes(), so_far)
    elif isinstance(batch, (str, int, float)):
        so_far = zlib.crc32(ascii(batch).encode(), so_far)
    return so_far


def _generators_of(owner: Any) -> SimpleNamespace:
    return SimpleNamespace(**generators_among(getattr(owner, "__dict__", {})))
