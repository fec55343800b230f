"""What a sampler drew the epoch's order from, so that a resume can draw the same order.

Trainer and accelerate resume by skipping batches, which is right only if the order follows from the epoch.
It does not with `group_by_length`, a weighted sampler, or most samplers and streams that people write.
"""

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

from . import random_state
from .data_position import INEXACT_WARNING, is_stream, sampler_of
from .manifest import RefusalError
from .session import Session

_VERSION = 1
_FILE_NAME = "hostprep-sampler-state.json"
_MOST_CHECKED = 10_000  # of an epoch's first indices
_ORDERED_BY_EPOCH = (
    SeedableRandomSampler,
    torch.utils.data.SequentialSampler,
    torch.utils.data.DistributedSampler,
)


class SamplerState:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sampler: Any = None  # or the batch sampler, or the stream
        self._is_stream = self._yields_rows = False
        self._initial_counters: dict[str, int] = {}
        self._saved: dict[str, Any] = {}  # until it is used
        self._at_draw: dict[str, Any] = {}

    @property
    def will_replay(self) -> bool:
        return "process" in self._saved

    def load(self, checkpoint: Path) -> None:
        if not (checkpoint / _FILE_NAME).exists():
            return
        stored, ranks = json.loads((checkpoint / _FILE_NAME).read_bytes()), self._session.checkpoints.ranks
        if stored["version"] > _VERSION:
            raise RefusalError(f"{checkpoint / _FILE_NAME} comes from a later release. Upgrade hostprep.")
        self._saved = stored["ranks"][ranks.rank if len(stored["ranks"]) == ranks.size else 0]

    def watch(self, loader: Any) -> None:
        """After `load`, and before the loader is told its epoch."""
        sampler = _source_of_order(loader)
        if sampler is not None and sampler is not self._sampler:
            self._initial_counters = _counters(sampler)
        self._sampler, self._is_stream = sampler, is_stream(loader)
        self._yields_rows = sampler is sampler_of(loader)
        if sampler is None:
            self._saved = {}
        elif self._saved and not self.will_replay:
            self._restore_own(self._saved)
            self._saved = {}

    def save(self, checkpoint: Path, is_within_epoch: bool) -> None:
        if self._sampler is None:
            return
        checkpoints = self._session.checkpoints
        states = checkpoints.ranks.gather(self._saved or (self._at_draw if is_within_epoch else self._own()))
        text = json.dumps({"version": _VERSION, "ranks": states})
        checkpoints.by_leader(lambda: (checkpoint / _FILE_NAME).write_text(text))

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
        sampler.__class__ = type(kind.__name__, (kind,), {"__iter__": draw, "__slots__": ()})
        try:
            yield
        finally:
            sampler.__class__ = kind

    def _draw(self, kind: Any, is_lazy: bool = False) -> Iterator[Any]:
        saved = self._rewind()
        with _with_attributes(self._sampler, self._attributes_of(saved)):
            items = iter(kind.__iter__(self._sampler))
            first = list(itertools.islice(items, 1)) if is_lazy or saved else []
        return self._checked(kind, itertools.chain(first, items), saved.get("check"))

    def _checked(self, kind: Any, items: Iterator[Any], expected: list[int] | None) -> Iterator[Any]:
        self._sampler.__class__ = kind  # a further pass is the script's own, such as an evaluation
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
            self._restore_own(saved)
            random_state.restore(random_state.of_process(), saved["process"])
        self._at_draw = dict(saved) or self._own() | {
            "process": random_state.capture(random_state.of_process()),
            "batch_size": _counters(self._sampler).get("batch_size") if self._yields_rows else None,
        }
        return saved

    def _attributes_of(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Those that shape the order, and that change with the batch or the number of ranks."""
        present, found = vars(self._sampler), {}
        if saved.get("batch_size") and "batch_size" in present:
            found["batch_size"] = saved["batch_size"]
        # accelerate gives a sampler a generator only on several ranks.
        if saved and "generator" in present:
            if "generator" not in saved["generators"]:
                found["generator"] = None
            elif present["generator"] is None:
                found["generator"] = torch.Generator()
                random_state.restore(found, saved["generators"])
        return found

    def _own(self) -> dict[str, Any]:
        counters = _counters(self._sampler).items() - self._initial_counters.items()
        generators = random_state.capture(random_state.of_object(self._sampler))
        return {"generators": generators, "counters": dict(sorted(counters))}

    def _restore_own(self, saved: dict[str, Any]) -> None:
        random_state.restore(random_state.of_object(self._sampler), saved["generators"])
        present = vars(self._sampler)
        present.update({name: value for name, value in saved["counters"].items() if name in present})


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
        source = source.sampler if type(source) is torch.utils.data.BatchSampler else source
    needs_none = type(source) in _ORDERED_BY_EPOCH or type(source).__module__.startswith("datasets.")
    is_plain_object = hasattr(source, "__dict__") and hasattr(source, "__iter__")
    return source if is_plain_object and not needs_none else None


def _counters(sampler: Any) -> dict[str, int]:
    return {name: value for name, value in vars(sampler).items() if type(value) is int}


@contextlib.contextmanager
def _with_attributes(owner: Any, values: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
