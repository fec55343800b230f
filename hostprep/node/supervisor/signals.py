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
def stop_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, _frame: object) -> None:
        if request.made and number == signal.SIGINT:
            request.at_once = True
        request.made = True

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
