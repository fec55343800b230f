"""What a sampler drew the epoch's order from, so that a resume can draw the same order.

Trainer and accelerate resume by skipping batches, which is right only if the order follows from the epoch.
It does not with `group_by_length`, a weighted sampler, or most samplers and streams that people write.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.accelerate.data_position import INEXACT_WARNING, is_stream, sampler_of
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.torch import random_state
from hostprep.runtime.adapters.torch.object_state import ObjectState
from hostprep.runtime.session import Session

_VERSION = 1
_FILE_NAME = "hostprep-sampler-{}-state.json"
_MOST_CHECKED = 10_000  # of an epoch's first indices
_ORDERED_BY_EPOCH = (SeedableRandomSampler, SequentialSampler, DistributedSampler)


class SamplerState:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sampler: Any = None  # or the batch sampler, or the stream
        self._is_stream = self._yields_rows = False
        self._own = ObjectState(None)
        self._resumed_step: int | None = None
        self._saved: dict[str, Any] = {}  # until it is used
        self._at_draw: dict[str, Any] = {}

    @property
    def will_replay(self) -> bool:
        return "process" in self._saved

    def load(self, step: int) -> None:
        checkpoints, self._resumed_step = self._session.checkpoints, step
        paths = checkpoints.path(step).glob(_FILE_NAME.format("*"))
        files = {int(path.name.split("-")[2]): path for path in paths}
        if not files:
            return
        stored = _read(files[min(files)])
        if stored["world_size"] == checkpoints.ranks.size and checkpoints.ranks.rank in files:
            stored = _read(files[checkpoints.ranks.rank])
        self._saved = stored["state"]

    def watch(self, loader: Any) -> None:
        """After `load`, and before the loader is told its epoch."""
        sampler = _source_of_order(loader)
        if sampler is not self._sampler:
            self._own = ObjectState(sampler)
        self._sampler, self._is_stream = sampler, is_stream(loader)
        self._yields_rows = sampler is sampler_of(loader)
        if self._resumed_step is not None and (self._saved or sampler is None):
            _seed_persistent_workers(loader, self._resumed_step)
        if sampler is None:
            self._saved = {}
        elif self._saved and not self.will_replay:
            self._own.restore(self._saved)
            self._saved = {}

    def save(self, step: int, is_within_epoch: bool) -> None:
        """Ranks whose state is that of the first file, in any node's folder, write nothing."""
        if self._sampler is None:
            return
        checkpoints, ranks = self._session.checkpoints, self._session.checkpoints.ranks
        state = self._saved or (self._at_draw if is_within_epoch else self._own.capture())
        data = json.dumps({"version": _VERSION, "world_size": ranks.size, "state": state}).encode()
        checksums, first = ranks.gather(zlib.crc32(data)), checkpoints.sharers[0]
        # Nodes that share no folder give each other these files, so the first may be any node's.
        firsts = set(ranks.gather(first))
        if ranks.rank == first or any(checksums[ranks.rank] != checksums[rank] for rank in firsts):
            (checkpoints.path(step) / _FILE_NAME.format(ranks.rank)).write_bytes(data)

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        """Around an epoch's first batch, at least. A replay leaves the process's generators rewound."""
        sampler, kind = self._sampler, type(self._sampler)
        if sampler is None or self._is_stream:
            if sampler is not None:
                self._rewind()  # here, since a stream's workers are seeded before it is read
            yield
            return

        def draw_lazily(_: Any) -> Iterator[Any]:
            yield from self._draw(kind, is_lazy=True)

        # The moment of the draw must not move: a loader draws a seed between iter() and next().
        draw = draw_lazily if inspect.isgeneratorfunction(kind.__iter__) else lambda _: self._draw(kind)
        _set_class(sampler, type(kind.__name__, (kind,), {"__iter__": draw, "__slots__": ()}))
        try:
            yield
        finally:
            _set_class(sampler, kind)

    def _draw(self, kind: Any, is_lazy: bool = False) -> Iterator[Any]:
        saved = self._rewind()
        with overridden(self._sampler, **self._attributes_of(saved)):
            # A sampler may be its own iterator, and another iter() on that would come back here.
            items = map(next, itertools.repeat(kind.__iter__(self._sampler)))
            first = list(itertools.islice(items, 1)) if is_lazy or saved else []
        return self._checked(kind, itertools.chain(first, items), saved.get("check"))

    def _checked(self, kind: Any, items: Iterator[Any], expected: list[int] | None) -> Iterator[Any]:
        _set_class(self._sampler, kind)  # a further pass is the script's own, such as an evaluation
        state, checksum = self._at_draw, 0
        for count, item in enumerate(itertools.islice(items, _MOST_CHECKED), 1):
            checksum = zlib.crc32(repr(item).encode(), checksum)
            state["check"] = [count, checksum]
            if expected and count == expected[0] and checksum != expected[1]:
                self._session.reporter.warn_once(INEXACT_WARNING)
            yield item
        yield from items

    def _rewind(self) -> dict[str, Any]:
        """Notes the state that the order is about to be drawn from. Returns the saved one, if it is that."""
        saved, self._saved = self._saved, {}
        if saved:
            self._own.restore(saved)
            random_state.restore(random_state.of_process(), saved["process"])
        batch_size = getattr(self._sampler, "batch_size", None)
        self._at_draw = dict(saved) or self._own.capture() | {
            "process": random_state.capture(random_state.of_process()),
            "batch_size": batch_size if self._yields_rows and type(batch_size) is int else None,
        }
        return saved

    def _attributes_of(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Those that shape the order, and that change with the batch or the number of ranks."""
        present, found = vars(self._sampler), {}
        if saved.get("batch_size") and "batch_size" in present:
            found["batch_size"] = saved["batch_size"]
        # accelerate gives a sampler a generator only on several ranks.
        if saved and "generator" in present:
            had_one = "generator" in saved["generators"]
            if isinstance(present["generator"], torch.Generator) and not had_one:
                found["generator"] = None
            elif present["generator"] is None and had_one:
                found["generator"] = torch.Generator()
                random_state.restore({"generator": found["generator"]}, saved["generators"])
        return found


def _read(path: Path) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(path.read_bytes())
    if stored["version"] > _VERSION:
        raise RefusalError(f"{path} comes from a later release. Upgrade hostprep.")
    return stored


def _seed_persistent_workers(loader: Any, step: int) -> None:
    """Their seed is drawn once in a run. Drawing it again would shift every later random number."""
    if getattr(loader, "persistent_workers", False) and not is_stream(loader):
        seed = (torch.initial_seed() + step) % 2**63
        getattr(loader, "base_dataloader", loader).generator = torch.Generator().manual_seed(seed)


def _set_class(sampler: Any, kind: type) -> None:
    object.__setattr__(sampler, "__class__", kind)  # it may be a frozen dataclass


def _source_of_order(loader: Any) -> Any:
    """None if the order needs no state, or the loader keeps its own."""
    if getattr(loader, "use_stateful_dataloader", False):
        return None
    if is_stream(loader):
        source: Any = loader.dataset
        source = source.dataset if isinstance(source, IterableDatasetShard) else source
    else:
        source = getattr(loader, "batch_sampler", None)
        source = getattr(loader, "sampler", None) if source is None else source
        source = source.batch_sampler if isinstance(source, BatchSamplerShard) else source
        source = source.sampler if type(source) is BatchSampler else source
    is_plain_object = hasattr(source, "__dict__") and hasattr(source, "__iter__")
    return source if is_plain_object and type(source) not in _ORDERED_BY_EPOCH else None
