"""Telling a job that hangs from one that is slow, and finding out where its ranks are stuck."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure
from hostprep.protocol.channel import STACK_SIGNAL, Channel
from hostprep.protocol.heartbeat import Heartbeat

_DUMP_SECONDS = 3
_WORDS = {
    "silence": ("without any output", "start"),
    "start": ("while loading or evaluating", "start"),
    "step": ("in a step", "step"),
    "save": ("in a save", "save"),
}


class HangWatch:
    """A job that has not loaded the runtime is taken for hung only if its file sets `deadlines.start`."""

    def __init__(self, deadlines: Mapping[str, int | None], clock: Clock) -> None:
        self._deadlines, self._clock = deadlines, clock
        self._progress: tuple[object, ...] = ()
        self._since = self._excused = clock.monotonic()

    @property
    def quiet_seconds(self) -> float:
        return self._clock.monotonic() - self._since

    def excuse(self) -> None:
        """The time up to now does not count against a deadline."""
        self._excused = self._clock.monotonic()

    def overdue(self, heartbeat: Heartbeat | None, has_runtime: bool, last_output: float) -> Failure | None:
        activity = (heartbeat and heartbeat.activity) or ("start" if has_runtime else "silence")
        if (progress := (activity, heartbeat and heartbeat.beats)) != self._progress:
            self._progress, self._since = progress, self._clock.monotonic()
        # Loading has no heartbeat of its own. During steps, output proves nothing: any thread may print.
        # A bare loop does not say when it has ended, so there the output may be the rest of the script's.
        if activity in ("start", "silence") or (heartbeat and heartbeat.stage == "looping"):
            self._since = max(self._since, last_output)
        deadline = self._deadlines.get(activity)
        if deadline and self._clock.monotonic() - max(self._since, self._excused) > deadline:
            words, key = _WORDS[activity]
            return Failure("hang", f"it hung {words} for {deadline} s (deadlines.{key})")
        return None


def stacks(channel: Channel, alive: list[psutil.Process]) -> Iterator[str]:
    """Each rank's Python stacks, as lines for the log. It leaves the ranks stopped, to be killed."""
    states = {}
    for process in alive:
        with contextlib.suppress(psutil.Error):
            if channel.stack_file(process.pid).exists():
                states[process] = process.status()
                process.suspend()
    if not states:
        for process in alive:
            with contextlib.suppress(psutil.Error):
                yield f"{process.name()} (pid {process.pid}) was {process.status()}"
    for process, state in states.items():
        path = channel.stack_file(process.pid)
        with contextlib.suppress(psutil.Error):
            _dump(process, path)
        rank, *frames = path.read_text(errors="replace").splitlines() or ["a rank"]
        yield f"{rank} (pid {process.pid}) was {state}{':' if frames else ', and gave no stack'}"
        yield from (f"  {frame}" for frame in frames if frame)


def _dump(process: psutil.Process, path: Path) -> None:
    """One rank runs at a time, or waking a frozen one would set the job going again."""
    size, deadline = path.stat().st_size, time.monotonic() + _DUMP_SECONDS
    process.send_signal(STACK_SIGNAL)
    process.resume()
    while path.stat().st_size == size and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.2)  # for the rest of a dump that has begun
    process.suspend()
