"""Going on from a row in the middle of an epoch, when the batches no longer end at that row."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderDispatcher

INEXACT_WARNING = (
    "this data loader does not give the order that it had before, so the rest of this epoch may repeat some "
    "rows and miss others"
)


def sampler_of(loader: Any) -> Any:
    """What orders a prepared loader's rows, if it is made of the usual parts."""
    batches = getattr(loader, "batch_sampler", None)
    batches = getattr(batches, "batch_sampler", batches)
    is_usual = type(batches) is torch.utils.data.BatchSampler and not is_stream(loader)
    return batches.sampler if is_usual else None  # type: ignore[union-attr]


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)


def rows_in_batch(loader: Any, ranks: int) -> int:
    """On all ranks together. A batch counts as one row where the loader does not say."""
    if is_stream(loader) or isinstance(loader, DataLoaderDispatcher):  # whose total_batch_size fails or errs
        size = getattr(loader.batch_sampler, "batch_size", None) or 1
        return size if isinstance(loader, DataLoaderDispatcher) and loader.split_batches else size * ranks
    try:
        return int(loader.total_batch_size)
    except (AttributeError, TypeError):
        return ranks


def skip_batches(loader: Any, count: int) -> Any:
    """Older releases of accelerate begin the new loader at epoch 0, and pass that on to its sampler."""
    rest = skip_first_batches(loader, count)
    if hasattr(loader, "iteration"):
        rest.iteration = loader.iteration
    return rest


def rest_of_epoch(
    loader: Any, rows: int, rows_per_batch: int, ranks: int, is_replayed: bool
) -> tuple[Any, bool]:
    """A loader without the first rows, and whether they are the very rows that other batches began with."""
    is_dispatched = isinstance(loader, DataLoaderDispatcher)
    if (sampler := sampler_of(loader)) is not None and not is_dispatched:
        rest = skip_batches(loader, 0)
        remaining = _RemainingBatches(loader.batch_sampler, sampler, rows, rows_per_batch)
        rest.batch_sampler.batch_sampler = remaining
        usual = (torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler)
        return rest, is_replayed or isinstance(sampler, usual)
    if is_stream(loader) and (is_dispatched or ranks == 1) and loader.num_workers <= 1:
        # accelerate fails on an empty stream, but not on one whose batches are all skipped.
        batches, odd_rows = divmod(rows, rows_per_batch)
        if isinstance(loader.dataset, Sized) and rows < len(loader.dataset):
            batches, odd_rows = 0, rows  # for the rest to have the right length
        elif isinstance(loader.dataset, Sized):
            return [], True
        rest = skip_batches(loader, batches)
        # A DataLoader refuses the plain assignment.
        vars(getattr(rest, "base_dataloader", rest))["dataset"] = _RemainingRows(loader.dataset, odd_rows)
        return rest, True
    return skip_batches(loader, rows // rows_per_batch), False


class _RemainingBatches:
    """This rank's share. The last batch is split evenly, where accelerate would fill it with seen rows."""

    def __init__(self, whole: Any, sampler: Any, skipped: int, rows_per_batch: int) -> None:
        self.sampler = sampler
        self.num_processes: int = getattr(whole, "num_processes", 1)
        self.batch_size = rows_per_batch // self.num_processes
        self._rank: int = getattr(whole, "process_index", 0)
        self._skipped = skipped
        count, last = divmod(max(len(sampler) - skipped, 0), rows_per_batch)
        self._sizes = [rows_per_batch] * count
        if last and not whole.drop_last:
            lacking = max(self.num_processes - last, 0)  # for each rank to get a row
            if count and rows_per_batch - lacking >= self.num_processes:
                self._sizes[-1], last = rows_per_batch - lacking, last + lacking
            self._sizes.append(last)

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[list[int]]:
        order, ranks = itertools.islice(self.sampler, self._skipped, None), self.num_processes
        for size in self._sizes:
            rows = list(itertools.islice(order, size))
            yield rows[size * self._rank // ranks : size * (self._rank + 1) // ranks] or rows[:1]


class _RemainingRows(torch.utils.data.IterableDataset[Any]):  # type: ignore[misc]
    def __init__(self, dataset: Any, skipped: int) -> None:
        self._dataset = dataset
        self._skipped = skipped

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataset, self._skipped, None)

    def __len__(self) -> int:
        return max(len(self._dataset) - self._skipped, 0)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
