"""What a Trainer before 5.3 is handed, so that it begins at any batch of any epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any


class StepInEpoch(int):
    """A saved step. Trainer divides it by the steps in an epoch to find the epoch that it begins with."""

    first_epoch = 0

    def __floordiv__(self, _: int) -> int:
        return self.first_epoch


class ResumedLoader:
    """The script's loader, except that one pass may be through the rest of an epoch."""

    def __init__(self, whole: Any, epoch_shift: int, on_first_batch: Callable[[], None]) -> None:
        self.whole = whole
        self.rest: Any = None
        self.length: int | None = None  # to report in place of the whole loader's
        self._epoch_shift = epoch_shift  # from Trainer's count
        self._on_first_batch = on_first_batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def __len__(self) -> int:
        return len(self.whole) if self.length is None else self.length

    def __iter__(self) -> Iterator[Any]:
        if self.rest is None:
            whole: Iterator[Any] = iter(self.whole)
            return whole
        batches = iter(self.rest)
        # accelerate 0.30 gives None for a loader without batches.
        first = [batch for batch in itertools.islice(batches, 1) if batch is not None]
        self._on_first_batch()
        return itertools.chain(first, batches if first else ())

    def set_epoch(self, epoch: int) -> None:
        for loader in (self.whole, self.rest):
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch + self._epoch_shift)


class AlignedBatches:
    """get_batch_samples() for 4.46, which fetches in groups counted from the epoch's start.

    Its steps do not end with those groups, but it scales the loss by the labels of each group.
    """

    def __init__(self, fetch: Callable[..., Any], size: int, done: int, batches: int, rows: int) -> None:
        self._fetch = fetch
        self._repeated = done % size
        self._sizes = iter([size] * (batches // size - done // size) + [rows % size or size])

    def __call__(self, batches: Iterator[Any], _size: int) -> tuple[list[Any], Any]:
        group, labels = self._fetch(batches, next(self._sizes, 0))
        group, self._repeated = group[self._repeated :], 0
        return group, labels
