"""A thread in each rank that reports its last collective, where it stands still, and how hard it works.

It reports as it goes, since a frozen rank cannot answer later. This module is imported while torch itself is.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections import deque

from hostprep.protocol.heartbeat import RankReport
from hostprep.runtime.activity import place_of, stacks
from hostprep.runtime.background.buffers import own_buffers
from hostprep.runtime.reporter import this_rank

_REPORT_SECONDS = 1
_SAMPLE_SECONDS = {"alone": 0.25, "with peers": 0.05}
_STILL_SECONDS = 3
# A loop that polls shows one or two.
_MOST_POSITIONS_WHILE_STILL = 2
_WINDOW_SECONDS, _WINDOW_STEPS, _WINDOWS = 8, 4, 3
# In these a rank may wait for the others. On a GPU it may anywhere, except while it loads data.
_MAY_WAIT = ("collective", "backward")
_LOADS_DATA = ("data", "new epoch")


class RankWatch:
    def __init__(self) -> None:
        self.forward_seconds = 0.0  # on the GPU, in this window
        self._reporter = this_rank()
        self._steps = 0
        self._epoch_began_at: tuple[int, int] | None = None
        self._thread: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._positions: deque[tuple[float, int, int]] = deque()  # of the innermost frame, by time
        self._shares: deque[float] = deque(maxlen=_WINDOWS)
        self._open_window()

    def note_step(self) -> None:
        """From the thread that trains."""
        self._steps += 1
        self._trainer = threading.get_ident()
        if self._thread is None:
            self._torch = torch = sys.modules["torch"]
            self._is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank = torch.distributed.get_rank() if self._is_distributed else 0
            size = torch.distributed.get_world_size() if self._is_distributed else 1
            self._report = RankReport(rank, size, max(int(os.environ.get("LOCAL_RANK") or 0), 0))
            self._thread = threading.Thread(target=self._watch, name="hostprep-watch", daemon=True)
            self._thread.start()
            # A thread that is inside torch while Python shuts down aborts the process.
            atexit.register(self._thread.join, _REPORT_SECONDS)
            atexit.register(self._has_ended.set)

    def note_new_epoch(self) -> None:
        self._epoch_began_at = self._progress

    @property
    def _progress(self) -> tuple[int, int]:
        return self._steps, self._reporter.heartbeat.beats

    def _watch(self) -> None:
        pause = _SAMPLE_SECONDS["with peers" if self._report.world_size > 1 else "alone"]
        progress = (0, 0)
        sampled = reported = moved = time.monotonic()
        while not self._has_ended.wait(pause):
            now = time.monotonic()
            self._sample(now, now - sampled)
            sampled = now
            if progress != (progress := self._progress):
                moved = now
            if now - reported >= _REPORT_SECONDS:
                reported = now
                self._send(is_late=now - moved > _STILL_SECONDS)

    def _sample(self, now: float, seconds: float) -> None:
        if not (stack := stacks(only=self._trainer).get(self._trainer)):
            return
        self._positions.append((now, id(stack[0].code), stack[0].instruction))
        while now - self._positions[0][0] > _STILL_SECONDS:
            self._positions.popleft()
        if self._report.world_size == 1 or self._reporter.heartbeat.activity not in (None, "step"):
            return
        place = place_of(stack)
        is_own = place in _LOADS_DATA if self._torch.cuda.is_initialized() else place not in _MAY_WAIT
        self._seconds += seconds
        self._own_seconds += seconds if is_own else 0
        if self._seconds >= _WINDOW_SECONDS and self._steps - self._first_step >= _WINDOW_STEPS:
            self._shares.append(round((self._own_seconds + self.forward_seconds) / self._seconds, 2))
            self._open_window()

    def _open_window(self) -> None:
        self._seconds = self._own_seconds = self.forward_seconds = 0.0
        self._first_step = self._steps

    def _send(self, is_late: bool) -> None:
        report, threads = self._report, stacks() if is_late else {}
        before, report.collectives = report.collectives, self._collectives()
        report.place = None
        if stack := threads.pop(self._trainer, None):
            positions = {position[1:] for position in self._positions}
            is_moving = len(positions) > _MOST_POSITIONS_WHILE_STILL or before != report.collectives
            report.place = "moving" if is_moving else place_of(stack, threads.values())
            if report.place == "data" and self._epoch_began_at == self._progress:
                report.place = "new epoch"
            self._reporter.send_unsent()
        own_buffers().release_if_short()
        report.pulse, report.buffer_bytes = report.pulse + 1, own_buffers().size
        report.work_shares = list(self._shares) if len(self._shares) == _WINDOWS else []
        self._reporter.channel.report(report)

    def _collectives(self) -> dict[str, int]:
        """The numbers that torch's flight recorder gives them too."""
        with contextlib.suppress(AttributeError, RuntimeError):
            groups = self._torch.distributed.distributed_c10d._world.pg_names.copy()
            return {name: group._get_sequence_number_for_group() for group, name in groups.items()}
        return {}


@functools.cache
def rank_watch() -> RankWatch:
    return RankWatch()
