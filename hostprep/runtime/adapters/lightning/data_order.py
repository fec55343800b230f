"""Notes what an epoch's order was drawn from, and on a resume draws it again and passes the used batches."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import time
from collections.abc import Iterator
from typing import Any

from hostprep.runtime.adapters.lightning import loaders
from hostprep.runtime.adapters.lightning.hooks import wrapped
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.torch import random_state
from hostprep.runtime.adapters.torch.object_state import ObjectState
from hostprep.runtime.reporter import this_rank

INEXACT_WARNING = (
    "the data loader does not give the batches that it gave before, so the rest of this epoch may repeat "
    "some rows and miss others"
)
# Only reading the used batches brings the workers' random numbers to where they were.
_READ_SECONDS = 30


class DataOrder:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._loader: Any = None  # Lightning's CombinedLoader
        self._sources: list[ObjectState] = []
        self._at_making: dict[str, Any] | None = None
        self._draw: dict[str, Any] = {}
        self._fetched = 0
        self._last: Any = None
        self._to_repeat: dict[str, Any] | None = None
        self._is_repeating = False

    @contextlib.contextmanager
    def watching(self, combined_loader: Any) -> Iterator[None]:
        """On the class, since Lightning makes the loader and begins to read it in one call."""
        originals = {"__iter__": combined_loader.__iter__, "__next__": combined_loader.__next__}

        def watched(original: Any, own: Any) -> Any:
            return lambda it: own(original, it) if it is self._loop._combined_loader else original(it)

        combined_loader.__iter__ = watched(originals["__iter__"], self._begin)
        combined_loader.__next__ = watched(originals["__next__"], self._fetch)
        try:
            with wrapped(self._loop, setup_data=self._make):
                yield
        finally:
            for name, original in originals.items():
                setattr(combined_loader, name, original)

    def capture(self) -> dict[str, Any]:
        fetcher, parts = self._loop._data_fetcher, self._loader.flattened
        ahead = getattr(fetcher, "batches", [])  # of a stream, to know which batch is the last
        try:
            pickled = pickle.dumps(ahead)
        except Exception:  # it is then read again
            pickled = None
        return {
            "made": (self._loop._last_train_dl_reload_epoch, self._at_making),
            "sources": [source.capture() for source in self._sources],
            "states": [part.state_dict() for part in parts] if all(map(loaders.is_stateful, parts)) else None,
            "draw": self._draw,
            "used": self._fetched - len(ahead),
            "uncounted": fetcher.fetched - self._fetched,  # after Lightning's own resume within an epoch
            "ahead": pickled,
            "last": loaders.checksum(self._last) if ahead else None,
        }

    def repeat(self, saved: dict[str, Any]) -> None:
        """From the next time that the loader is begun."""
        self._to_repeat = saved["draw"]

    def make_as_before(self, saved: dict[str, Any]) -> None:
        """With reload_dataloaders_every_n_epochs, the script's hook may have drawn another loader since."""
        epoch, at_making = saved["made"]
        if self._trainer.reload_dataloaders_every_n_epochs and epoch > self._loop._last_train_dl_reload_epoch:
            _restore_process(at_making or {})
            self._loop._combined_loader = None
            with overridden(self._loop.epoch_progress.current, processed=epoch, completed=epoch):
                self._loop.setup_data()
            self._at_making = at_making

    def restore_between_epochs(self, saved: dict[str, Any], has_same_batches: bool) -> None:
        self._restore_sources(saved["sources"])
        if has_same_batches and self._load_states(saved):
            iter(self._loader)  # or the next epoch would be what is left of the last, which is nothing

    def pass_used(self, saved: dict[str, Any], used: int | None) -> None:
        """`used` is the number of batches, if they are of another size than the saved ones."""
        fetcher, has_same_batches = self._loop._data_fetcher, used is None
        ahead = pickle.loads(saved["ahead"]) if has_same_batches and saved["ahead"] else []
        if has_same_batches and self._load_states(saved):
            self._to_repeat = None
            iter(fetcher)
            self._draw = saved["draw"]
            self._fetched += saved["used"] + len(ahead)
            ahead += getattr(fetcher, "batches", [])
            is_over = fetcher.done and not ahead
        else:
            if not self._is_repeating:  # it was begun before the checkpoint was known
                self._loader.reset()
                iter(fetcher)
            reads_ahead = len(getattr(fetcher, "batches", []))
            is_over = not self._read_to((saved["used"] if used is None else used) + reads_ahead)
            if has_same_batches and not self._is_as_before(saved):
                this_rank().warn_once(INEXACT_WARNING)
            ahead = [] if is_over or not reads_ahead else ahead or [self._last]
        if hasattr(fetcher, "batches"):
            fetcher.batches = ahead
        fetcher.fetched = self._fetched + (saved["uncounted"] if has_same_batches else 0)
        fetcher.done = is_over or (fetcher.length is not None and fetcher.fetched >= fetcher.length)
        self._to_repeat, self._is_repeating = None, False

    def _make(self, original: Any) -> None:
        if self._loop._should_reload_train_dl:
            self._at_making = _capture_process()
        original()

    def _begin(self, original: Any, loader: Any) -> Any:
        if loader is not self._loader:
            self._loader = loader
            self._sources = [ObjectState(each) for part in loader.flattened for each in loaders.sources(part)]
        if self._to_repeat:
            self._restore_sources(self._to_repeat["sources"])
            _restore_process(self._to_repeat["process"])
            self._is_repeating = True
        sources = [source.capture() for source in self._sources]
        self._draw = {"sources": sources, "process": _capture_process(), "passes": {}, "first": None}
        self._fetched = 0
        return original(loader)

    def _fetch(self, original: Any, loader: Any) -> Any:
        """A sampler draws at its first batch. The shorter of several loaders does so again at each pass."""
        index = self._fetched
        for began, process in self._to_repeat["passes"].values() if self._to_repeat else ():
            if began == index:
                _restore_process(process)
        if index and len(loader.flattened) == 1:
            batch = original(loader)
        else:
            process, before = _capture_process(), list(loader._iterator.iterators)
            batch = original(loader)
            for number, (part, now) in enumerate(zip(loader.flattened, loader._iterator.iterators)):
                if not index or now is not before[number] or loaders.begins_pass(part, index):
                    self._draw["passes"][number, bool(index)] = (index, process)
        if not index:
            self._draw["first"] = loaders.checksum(batch)
        self._fetched, self._last = index + 1, batch
        return batch

    def _read_to(self, count: int) -> bool:
        """False if the epoch ends before."""
        reporter, parts = this_rank(), self._loader.flattened
        deadline, may_jump = time.monotonic() + _READ_SECONDS, len(parts) == 1
        while self._fetched < count:
            if next(self._loader, None) is None:
                return False
            reporter.mark_alive()
            if may_jump and time.monotonic() > deadline:
                may_jump = False
                self._jump(parts[0], count - self._fetched)
        return True

    def _jump(self, loader: Any, count: int) -> None:
        """Takes batches from the sampler alone. Those that the workers have already must still be read."""
        iterator = self._loader._iterator
        indices = getattr(iterator.iterators[0], "_sampler_iter", None)
        if indices is None or loaders.is_stream(loader):
            this_rank().say(f"reading past {count} more batches, which this epoch had used")
            return
        count -= loader.num_workers * (loader.prefetch_factor or 0)
        jumped = sum(1 for _ in itertools.islice(indices, max(count, 0)))
        self._fetched += jumped
        iterator._idx += jumped
        if jumped and loader.num_workers:
            this_rank().say(
                f"skipped {jumped} used batches unread. The rows keep their order, but random augmentation "
                "in the workers will differ from that of an undisturbed run"
            )

    def _is_as_before(self, saved: dict[str, Any]) -> bool:
        is_last_same = saved["last"] is None or saved["last"] == loaders.checksum(self._last)
        return bool(is_last_same and self._draw["first"] == saved["draw"]["first"])

    def _restore_sources(self, captured: list[dict[str, Any]]) -> None:
        for source, state in zip(self._sources, captured):
            source.restore(state)

    def _load_states(self, saved: dict[str, Any]) -> bool:
        parts = self._loader.flattened
        if not (saved["states"] and all(map(loaders.is_stateful, parts))):
            return False
        for part, state in zip(parts, saved["states"]):
            part.load_state_dict(state)
        return True


def _capture_process() -> dict[str, Any]:
    return random_state.capture(random_state.of_process())


def _restore_process(captured: dict[str, Any]) -> None:
    random_state.restore(random_state.of_process(), captured)
