"""A thread for work that training does not wait for."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable


class Worker:
    """Does its tasks in order, and none after one has failed. Unlike a pool's, it never holds up an exit."""

    def __init__(self, name: str) -> None:
        self.error: Exception | None = None
        self._tasks: queue.SimpleQueue[Callable[[], object] | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def done(self) -> threading.Event:
        """Set once the tasks that have been submitted so far have ended."""
        self._tasks.put(event := threading.Event())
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
