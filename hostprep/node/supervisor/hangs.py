"""Telling a job that hangs from one that is slow, and finding out where its ranks are stuck."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from hostprep.node.supervisor import rank_states
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.rank_states import RankView
from hostprep.node.supervisor.step_deadline import StepDeadline
from hostprep.protocol.channel import STACK_SIGNAL, Channel
from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState

_DUMP_SECONDS = 3
_RESUMED = ("hostprep", "option", "self")
_WORDS = {
    "silence": ("without any output", "start"),
    "start": ("while loading or evaluating", "start"),
    "step": ("in a step", "step"),
    "save": ("in a save", "save"),
}


class HangWatch:
    """A job that has not loaded the runtime is taken for hung only if its file sets `deadlines.start`.

    Where the file sets no deadline for an activity, `shortest_ACTIVITY` holds once the ranks show a hang.
    """

    def __init__(self, spec: JobSpec, state: JobState, clock: Clock) -> None:
        self._deadlines, self._state, self._clock = spec.deadlines, state, clock
        self._stops_at_a_hang = spec.actions.get("hang") == "stop"
        self._activity: str = "silence"
        self._beats: int | None = None
        self._step: int | None = None
        self._since = self._excused = self._looked_alive = clock.monotonic()
        self._longest_stuck = 0.0  # since the last sign of life
        shortest, usual = spec.deadlines.get("shortest_step"), spec.deadlines.get("step")
        self._automatic = StepDeadline(shortest, usual, state) if shortest and usual else None

    @property
    def quiet_seconds(self) -> float:
        return self._clock.monotonic() - self._since

    def excuse(self) -> None:
        """The time up to now does not count against a deadline."""
        self._excused = self._looked_alive = self._clock.monotonic()

    def overdue(
        self, heartbeat: Heartbeat | None, has_runtime: bool, last_output: float, ranks: list[RankView]
    ) -> Failure | None:
        now = self._clock.monotonic()
        activity = (heartbeat and heartbeat.activity) or ("start" if has_runtime else "silence")
        beats, self._step = (heartbeat.beats, heartbeat.step) if heartbeat else (None, None)
        if (activity, beats) != (self._activity, self._beats):
            if self._automatic and self._activity == "step":
                self._automatic.see_gap(now - max(self._since, self._excused), self._longest_stuck)
            self._activity, self._beats, self._since, self._longest_stuck = activity, beats, now, 0
        # Loading has no heartbeat of its own. During steps, output proves nothing: any thread may print.
        # A bare loop does not say when it has ended, so there the output may be the rest of the script's.
        if activity in ("start", "silence") or (heartbeat and heartbeat.stage == "looping"):
            self._since = max(self._since, last_output)
        if not rank_states.are_stuck(ranks):
            self._looked_alive = now
        stuck = now - max(self._since, self._looked_alive)
        self._longest_stuck = max(self._longest_stuck, stuck)
        deadline = self._deadline(ranks, stuck)
        if deadline and now - max(self._since, self._excused) > deadline:
            (words, key), who = _WORDS[activity], rank_states.who_stopped(ranks)
            return Failure("hang", f"it hung {words} for {deadline} s (deadlines.{key}){who and ': '}{who}")
        return None

    def was_a_guess(self, ranks: list[RankView]) -> bool:
        """Call it once, as this node or another ends the attempt for a hang."""
        automatic = self._automatic
        if not (automatic and self._activity == "step") or rank_states.frozen(ranks):
            return False
        is_early = self.quiet_seconds < automatic.patient and automatic.may_guess(self._step)
        if is_early:
            automatic.note_guess(self._step)
        return is_early

    def _deadline(self, ranks: list[RankView], stuck_seconds: float) -> int | None:
        shortest = self._deadlines.get(f"shortest_{self._activity}")
        if shortest and rank_states.frozen(ranks):
            return shortest
        if not (self._automatic and self._activity == "step"):
            return self._deadlines.get(self._activity)
        # A wrong guess must cost no more than the steps since a checkpoint.
        can_go_on = self._state.resume in _RESUMED and not self._stops_at_a_hang
        early = self._automatic.when_stuck(self._step)
        return early if can_go_on and stuck_seconds > early else self._automatic.patient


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
