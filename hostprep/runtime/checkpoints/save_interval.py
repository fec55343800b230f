"""How fast the steps come, and when a save by time is due."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Literal

# The time between failures that `auto` assumes for one node. More nodes fail that much more often.
_NODE_RUNS_FOR = 2 * 24 * 3600
_FIRST_INTERVAL = 300
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60, 4 * 3600
_SPEED_WINDOW = 600


def automatic_interval(save_seconds: float | None, nodes: int) -> float:
    """Young's formula: it balances the time that saves take against the time that a failure loses."""
    if save_seconds is None:
        return _FIRST_INTERVAL
    best = math.sqrt(2 * save_seconds * _NODE_RUNS_FOR / nodes)
    return min(max(best, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)


class SaveTimer:
    def __init__(self, every: int | Literal["auto"] | None, nodes: int) -> None:
        self._every = every
        self._nodes = nodes
        self._save_seconds: float | None = None
        self._since = time.monotonic()

    def is_due(self) -> bool:
        every = automatic_interval(self._save_seconds, self._nodes) if self._every == "auto" else self._every
        return every is not None and time.monotonic() - self._since >= every

    def saved(self, began: float) -> None:
        self._since = time.monotonic()
        self._save_seconds = self._since - began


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
