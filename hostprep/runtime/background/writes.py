"""One session's files that the framework takes for saved, and that a thread has yet to write."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from hostprep.runtime.background import readers
from hostprep.runtime.background.buffers import own_buffers
from hostprep.runtime.background.worker import Worker
from hostprep.runtime.reporter import this_rank

_deferring = threading.local()


def writes_for(path: Path) -> Writes | None:
    """Those that may take this file over: only within the framework's save, and only in its checkpoint."""
    writes, folder = getattr(_deferring, "scope", (None, ""))
    return writes if writes and Path(os.path.realpath(path)).is_relative_to(folder) else None


class Writes:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.are_optional = (
            False  # the next writes: their failure goes to `optional_error`, and is not raised
        )
        self.optional_error: Exception | None = None
        self._buffers = own_buffers()
        self._writer = Worker("hostprep-writer")
        self._reporter = this_rank()
        self._done = self._writer.done()
        self._step: int | None = None

    @property
    def error(self) -> Exception | None:
        return self._writer.error

    @property
    def is_busy(self) -> bool:
        return not self._done.is_set()

    def begin_save(self, step: int) -> None:
        """The buffers hold one step at a time."""
        if step != self._step:
            self._step = step
            self.wait()
            self._buffers.begin_save()

    @contextlib.contextmanager
    def deferring(self, checkpoint: Path) -> Iterator[None]:
        _deferring.scope = (self if self.is_on else None), Path(os.path.realpath(checkpoint))
        try:
            yield
        finally:
            del _deferring.scope

    def buffer(self, size: int) -> mmap.mmap | None:
        if (buffer := self._buffers.take(size)) is None:
            self._reporter.warn_once(
                "too little memory is free to save in the background, so saves pause training"
            )
        return buffer

    def submit(self, path: Path, task: Callable[[], None], buffer: mmap.mmap | None = None) -> None:
        """Whatever uses `path` waits for the task, which also frees the buffer."""
        is_optional = self.are_optional

        def work() -> None:
            try:
                task()
            except Exception as error:
                print(f"hostprep: writing {path} in the background failed: {error}\n", end="", flush=True)
                if not is_optional:
                    raise
                self.optional_error = error
            finally:
                if buffer:
                    self._buffers.give_back(buffer)

        self._writer.submit(work)
        self._done = self._writer.done()
        readers.hold_file(path, self._done, self.wait)

    def submit_new_file(self, path: Path, task: Callable[[], None], buffer: mmap.mmap) -> None:
        """It is there at once, empty: a loader would pass over a missing optimizer without a word."""
        path.unlink(missing_ok=True)
        path.touch()
        self.submit(path, task, buffer)

    def then(self, path: Path, task: Callable[[], None]) -> None:
        """After the writes so far; at once if there are none."""
        if self.is_busy or self.error:
            self.submit(path, task)
        else:
            task()

    def wait(self) -> None:
        self._done.wait()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.error:
            raise self.error

    def done(self) -> threading.Event:
        return self._done

    def close(self) -> None:
        self._buffers.release()
