"""A thread for work that training does not wait for."""

from __future__ import annotations

import mmap
import os
import queue
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.05


class Done(threading.Event):
    """A forked process can wait for it too, though it has none of the threads."""

    def __init__(self) -> None:
        super().__init__()
        self._pid, self._shared = os.getpid(), mmap.mmap(-1, 1)

    def set(self) -> None:
        self._shared[0] = 1
        super().set()

    def is_set(self) -> bool:
        return bool(self._shared[0])

    def wait(self, timeout: float | None = None) -> bool:
        if os.getpid() == self._pid:
            return super().wait(timeout)
        while not self.is_set():
            time.sleep(_POLL_SECONDS)
        return True


class Worker:
    """Does its tasks in order, and none after one has failed. Unlike a pool's, it never holds up an exit."""

    def __init__(self, name: str) -> None:
        self.error: Exception | None = None
        self._tasks: queue.SimpleQueue[Callable[[], object] | threading.Event] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def submit(self, task: Callable[[], object]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._tasks.put(task)

    def done(self) -> threading.Event:
        """Set once the tasks that have been submitted so far have ended."""
        event = Done()
        event.set() if self._thread.ident is None else self._tasks.put(event)
        return event

    def _work(self) -> None:
        while True:
            self._do(self._tasks.get())

    def _do(self, task: Callable[[], object] | threading.Event) -> None:
        if isinstance(task, threading.Event):
            task.set()
        elif self.error is None:
            try:
                task()
            except Exception as error:
                self.error = error
