"""How fast the steps come, and when a save by time is due."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Literal

# The time between failures that `auto` assumes for one node. More nodes fail that much more often.
_NODE_RUNS_FOR = 2 * 24 * 3600
_FIRST_INTERVAL = 300
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60, 4 * 3600
_SPEED_WINDOW = 600


def automatic_interval(save_seconds: float | None, runs_for: float) -> float:
    """Young's formula: it balances the time that saves take against the time that a failure loses."""
    if save_seconds is None:
        return min(_FIRST_INTERVAL, runs_for / 4)
    best = math.sqrt(2 * save_seconds * runs_for)
    return min(max(best, min(_SHORTEST_INTERVAL, runs_for / 10)), _LONGEST_INTERVAL)


def time_between_failures(nodes: int, restarts: Sequence[float]) -> float:
    """`restarts` are the times of the latest. A single one shows no rate."""
    assumed = _NODE_RUNS_FOR / nodes
    if len(restarts) < 2:
        return assumed
    return min(assumed, max((time.time() - restarts[0]) / (len(restarts) - 1), _SHORTEST_INTERVAL))


class SaveTimer:
    def __init__(self, every: int | Literal["auto"] | None, nodes: int, restarts: Sequence[float]) -> None:
        self.save_seconds: float | None = None  # for which the last one has held the steps up
        self._every, self._nodes, self._restarts = every, nodes, restarts
        self._since = time.monotonic()

    def is_due(self, is_writing: bool) -> bool:
        waited = time.monotonic() - self._since
        if self._every != "auto":
            return self._every is not None and waited >= self._every
        runs_for = time_between_failures(self._nodes, self._restarts)
        return not is_writing and waited >= automatic_interval(self.save_seconds, runs_for)

    def begin_again(self) -> None:
        self._since = time.monotonic()


class Speedometer:
    """Over the last minutes, saves and evaluations included, since it serves to tell the time left."""

    def __init__(self) -> None:
        self._ends: deque[float] = deque()

    def step_ended(self) -> float | None:
        ends = self._ends
        ends.append(time.monotonic())
        while len(ends) > 2 and ends[-1] - ends[1] > _SPEED_WINDOW:
            ends.popleft()
        return (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else None
