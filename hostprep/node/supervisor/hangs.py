"""Telling a job that hangs from one that is slow, and finding out where its ranks are stuck."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping

import psutil

from hostprep.training.channel import STACK_SIGNAL, Channel, Report

_DUMP_SECONDS = 3
_WORDS = {"start": "while loading or evaluating", "step": "in a step", "save": "in a save"}


class HangWatch:
    """It is armed by the runtime's first report, so a job without the runtime is never taken for hung."""

    def __init__(self, deadlines: Mapping[str, int | None]) -> None:
        self._deadlines = deadlines
        self._beat: tuple[object, ...] = ()
        self._since = time.monotonic()

    def overdue(self, report: Report | None, last_output: float) -> str | None:
        if report is None or report.activity is None:
            return None
        if (beat := (report.activity, report.beats)) != self._beat:
            self._beat, self._since = beat, time.monotonic()
        # Loading has no heartbeat of its own. During steps, output proves nothing: any thread may print.
        since = max(self._since, last_output) if report.activity == "start" else self._since
        deadline = self._deadlines.get(report.activity)
        if deadline and time.monotonic() - since > deadline:
            return f"it hung {_WORDS[report.activity]} for {deadline} s (deadlines.{report.activity})"
        return None


def stacks(channel: Channel, alive: list[psutil.Process]) -> Iterator[str]:
    """Each rank's Python stacks, as lines for the log."""
    ranks = [(process, path) for process in alive if (path := channel.stack_file(process.pid)).exists()]
    states, sizes = {}, {path: path.stat().st_size for _, path in ranks}
    for process, _ in ranks:
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            states[process] = process.status()
            os.kill(process.pid, STACK_SIGNAL)
            os.kill(process.pid, signal.SIGCONT)
    deadline = time.monotonic() + _DUMP_SECONDS
    while time.monotonic() < deadline and any(path.stat().st_size == size for path, size in sizes.items()):
        time.sleep(0.1)
    time.sleep(0.2)  # for the rest of a dump that has begun
    for process, path in ranks:
        rank, *frames = path.read_text(errors="replace").splitlines() or ["a rank"]
        ending = ":" if frames else ", and gave no stack"
        yield f"{rank} (pid {process.pid}) was {states.get(process, 'gone')}{ending}"
        yield from (f"  {frame}" for frame in frames if frame)
