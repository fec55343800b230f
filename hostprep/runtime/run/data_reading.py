"""Reads a data set's rows into a `DataSummary`, without disturbing the data set or the random numbers."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import heapq
import itertools
import multiprocessing
import os
import random
import signal
import stat
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from hostprep.runtime.run.data_summary import BINS, SKETCH_SIZE, DataSummary, RowsDigest

_SAMPLE_ROWS = 512
_ROWS_READ_TWICE = 16
_HEAD_ROWS = 16
_BATCH_VALUES = 2**14
_WHOLE_SECONDS = 10
_TIMEOUT_SECONDS = 90
_MASK = "attention_mask"


def summarize(dataset: Any, held_out: Any = None, used_columns: Collection[str] = ()) -> DataSummary:
    """In a child process, as a data loader's worker reads. If that fails, only the length is known."""
    try:
        rows = len(dataset)
    except TypeError:
        rows = None
    if rows is None and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return DataSummary(None)  # a child would share this process's connection to Ray
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender, _file_offsets_kept():
        if (pid := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                # A stream that shuffles itself then gives the same rows at each launch.
                for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
                    seed(0)
                sender.send(_read(dataset, rows, held_out, used_columns))
            finally:
                os._exit(0)
        sender.close()
        try:
            return receiver.recv() if receiver.poll(_TIMEOUT_SECONDS) else DataSummary(rows)
        except EOFError:
            return DataSummary(rows)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


@contextlib.contextmanager
def _file_offsets_kept() -> Iterator[None]:
    """A child shares them, and a data set may have a file open."""
    offsets = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        yield
    finally:
        for descriptor, offset in offsets.items():
            with contextlib.suppress(OSError):
                os.lseek(descriptor, offset, os.SEEK_SET)


def _read(dataset: Any, rows: int | None, held_out: Any, used_columns: Collection[str]) -> DataSummary:
    if rows is None or isinstance(dataset, torch.utils.data.IterableDataset):
        first = list(itertools.islice(dataset, _SAMPLE_ROWS))
        sample = _digest(first, _used(first[0], used_columns))
        return DataSummary(rows, sample, sample if len(first) < _SAMPLE_ROWS else None)

    dataset = _with_arrays(dataset)
    columns = _used(dataset[0], used_columns)
    for index in _evenly(rows, _ROWS_READ_TWICE):  # random augmentation is no part of what the data is
        once, again = _columns(dataset[index]), _columns(dataset[index])
        columns = [
            name for name in columns if _hash(_arrays(once.get(name))) == _hash(_arrays(again.get(name)))
        ]
    began = time.monotonic()
    sample = _digest((dataset[index] for index in _evenly(rows, _SAMPLE_ROWS)), columns)
    seconds_per_row = (time.monotonic() - began) / min(rows, _SAMPLE_ROWS)
    if rows <= _SAMPLE_ROWS:
        whole = sample
    elif rows * seconds_per_row < _WHOLE_SECONDS:
        whole = _digest((dataset[index] for index in range(rows)), columns)
    else:
        return DataSummary(rows, sample)
    both = None
    with contextlib.suppress(Exception):  # it may be missing, a stream, or several
        if len(held_out) * seconds_per_row < _WHOLE_SECONDS:
            held_out = _with_arrays(held_out)
            rest = _digest((held_out[index] for index in range(len(held_out))), columns)
            both = f"{(int(whole.total, 16) + int(rest.total, 16)) % 2**64:016x}"
    return DataSummary(rows, sample, whole, both)


def _evenly(rows: int, most: int) -> list[int]:
    return sorted({at * (rows - 1) // (most - 1) for at in range(most)})


def _with_arrays(dataset: Any) -> Any:
    """An Arrow table gives arrays far faster than lists."""
    is_plain_table = hasattr(dataset, "with_format") and dataset.format["type"] is None
    return dataset.with_format("numpy") if is_plain_table else dataset


def _columns(row: Any) -> dict[str, Any]:
    if isinstance(row, tuple):
        return {str(index): value for index, value in enumerate(row)}
    if not isinstance(row, Mapping):
        return {"": row}
    columns = {str(name): value for name, value in row.items()}
    if _MASK not in columns:
        return columns
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        # How far a row is padded depends on its neighbours.
        is_token = numpy.asarray(columns[_MASK]) != 0
        for name, value in columns.items():
            if is_token.ndim == 1 and numpy.shape(value) == is_token.shape:
                columns[name] = numpy.asarray(value)[is_token]
    return columns


def _used(row: Any, used_columns: Collection[str]) -> list[str]:
    names = sorted(_columns(row).keys() - {_MASK})
    return [name for name in names if name in used_columns] or names


def _arrays(value: Any) -> list[Any]:
    """Its content as flat arrays of int64 or float32, whichever containers hold it."""
    if isinstance(value, torch.Tensor):
        value = (value.detach().float() if value.is_floating_point() else value).numpy()
    elif isinstance(value, str):
        value = numpy.frombuffer(value.encode(errors="backslashreplace"), numpy.uint8)
    elif isinstance(value, bytes):
        value = numpy.frombuffer(value, numpy.uint8)
    elif isinstance(value, Mapping):
        return [array for name in sorted(value, key=str) for array in _arrays(value[name])]
    elif isinstance(value, (list, tuple)) and not (value and isinstance(value[0], (int, float))):
        return [array for item in value for array in _arrays(item)]
    array = numpy.asarray(value)
    if array.dtype.kind in "biuf":
        return [array.reshape(-1).astype(numpy.float32 if array.dtype.kind == "f" else numpy.int64)]
    return [inner for item in array.tolist() for inner in _arrays(item)] if array.ndim else []


def _hash(arrays: Iterable[Any]) -> int:
    content = b"".join(arrays)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big")


def _counts(arrays: list[Any], column: int) -> Any:
    """Of their values, hashed into bins. Floats that are about equal count as one value."""
    exact = [array if array.dtype == numpy.int64 else array.view(numpy.int32) >> 20 for array in arrays]
    mixed = numpy.concatenate(exact, dtype=numpy.int64).view(numpy.uint64)
    mixed += numpy.uint64(column << 40)
    mixed *= numpy.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> numpy.uint64(29)
    mixed *= numpy.uint64(0xBF58476D1CE4E5B9)
    return numpy.bincount((mixed >> numpy.uint64(32)).view(numpy.int64) % BINS, minlength=BINS)


def _batches(rows: Iterable[Any], names: list[str]) -> Iterator[list[list[list[Any]]]]:
    """Arrays by row and column. Every restart waits for this, and numpy is slow on single short rows."""
    batch, values = [], 0
    for columns in map(_columns, rows):
        batch.append([_arrays(columns.get(name)) for name in names])
        values += 1 + sum(array.size for arrays in batch[-1] for array in arrays)
        if values >= _BATCH_VALUES:
            yield batch
            batch, values = [], 0
    yield batch


def _digest(rows: Iterable[Any], names: list[str]) -> RowsDigest:
    hashes, counts, is_tokens = [], numpy.zeros(BINS, numpy.int64), True
    for batch in _batches(rows, names):
        hashes += [_hash(itertools.chain.from_iterable(row)) for row in batch]
        for number, column in enumerate(zip(*batch)):
            if arrays := list(itertools.chain.from_iterable(column)):
                is_tokens = is_tokens and all(each.dtype == numpy.int64 and each.size > 1 for each in arrays)
                counts += _counts(arrays, number)
    return RowsDigest(
        total=f"{sum(hashes) % 2**64:016x}",
        order=hashlib.sha256(repr(hashes).encode()).hexdigest()[:16],
        sketch=" ".join(f"{each:016x}"[:10] for each in heapq.nsmallest(SKETCH_SIZE, set(hashes))),
        head=" ".join(f"{each:016x}"[:6] for each in hashes[:_HEAD_ROWS]),
        counts=" ".join(map(str, counts)),
        is_tokens=is_tokens,
    )
