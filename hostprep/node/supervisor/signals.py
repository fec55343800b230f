"""Turns signals into a request to stop."""

import contextlib
import signal
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class StopRequest:
    made: bool = False
    at_once: bool = False  # a second Ctrl-C: do not wait for a save

    @contextlib.contextmanager
    def on_signals(self) -> Iterator["StopRequest"]:
        def handle(number: int, _frame: object) -> None:
            if self.made and number == signal.SIGINT:
                self.at_once = True
            self.made = True

        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        with contextlib.ExitStack() as restore:
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handle))
            yield self
