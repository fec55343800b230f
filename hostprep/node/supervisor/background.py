"""Work on files that may take hours, while the supervisor goes on answering systemd and its peers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Background:
    """One task at a time. Unlike a pool's, it never holds up an exit."""

    def __init__(self) -> None:
        self._future: Future[Any] = Future()
        self._future.set_result(None)

    @property
    def is_busy(self) -> bool:
        return not self._future.done()

    def start(self, task: Callable[[], object]) -> None:
        """Unless it is busy. An error of the last task is raised here."""
        if self.is_busy:
            return
        self._future, last = Future(), self._future
        threading.Thread(target=self._work, args=(task, self._future), daemon=True).start()
        last.result()

    def wait(self, tick: Callable[[], None]) -> Any:
        while self.is_busy:
            tick()
        last, self._future = self._future, Future()
        self._future.set_result(None)
        return last.result()

    @staticmethod
    def _work(task: Callable[[], object], future: Future[Any]) -> None:
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
