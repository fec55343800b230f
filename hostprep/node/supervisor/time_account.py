"""Books a job's time in its state. The ranks time their steps and saves, and the supervisor the rest."""

from hostprep.node.supervisor.clock import Clock
from hostprep.protocol.assignment import SPARE
from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.job_state import ACTIVE, JobState

_CHECKPOINTS_REMEMBERED = 20


class TimeAccount:
    def __init__(self, state: JobState, clock: Clock) -> None:
        self.has_launched = False
        self._state, self._clock = state, clock
        self._is_counting = _is_meant_to_train(state)
        self._is_starting = True
        self._earlier_steps = self._earlier_saves = 0.0  # before this launch
        self._checkpoint: str | None = None  # the last that this launch has told of
        state.spending = "waiting"  # for as long as no supervisor has run

    def begin(self, state: JobState) -> None:
        """A start by the user. The time before it is not the job's."""
        self._state, self._is_counting = state, False

    def count(self, is_waiting: bool | None = None) -> None:
        """Books the time since the last call. Without `is_waiting`, that stays as it was."""
        state, now = self._state, self._clock.wall()
        seconds = max(now - state.updated, 0) if self._is_counting else 0
        state.wall_seconds += seconds
        state.starting_seconds += seconds if state.spending == "starting" else 0
        state.waiting_seconds += seconds if state.spending == "waiting" else 0
        state.updated, self._is_counting = now, _is_meant_to_train(state)
        is_waiting = state.spending == "waiting" if is_waiting is None else is_waiting
        state.spending = "waiting" if is_waiting else "starting" if self._is_starting else ""

    def note_launch(self) -> None:
        state = self._state
        self._lose_steps_after(state.sealed_seconds)
        self.has_launched, self._earlier_saves, self._checkpoint = True, state.saving_seconds, None

    def note_failure(self, idle_seconds: float) -> None:
        """`idle_seconds` have passed in waiting for a deadline."""
        self._is_starting, was_starting = True, self._state.spending != ""
        self.count()
        self._state.waiting_seconds += 0 if was_starting else idle_seconds

    def absorb(self, heartbeat: Heartbeat) -> None:
        state = self._state
        if not self.has_launched:
            return
        if self._is_starting and (heartbeat.activity == "step" or heartbeat.step_seconds):
            self._is_starting = False
            self.count()
            # The heartbeat was read a moment after the steps began.
            state.starting_seconds -= min(
                heartbeat.step_seconds + heartbeat.saving_seconds, state.starting_seconds
            )
        if heartbeat.checkpoint and heartbeat.checkpoint != self._checkpoint:
            self._checkpoint = heartbeat.checkpoint
            self._note_checkpoint(heartbeat.checkpoint, heartbeat.sealed_seconds)
        state.step_seconds = self._earlier_steps + heartbeat.step_seconds
        state.sealed_seconds = self._earlier_steps + heartbeat.sealed_seconds
        state.saving_seconds = self._earlier_saves + heartbeat.saving_seconds

    def _note_checkpoint(self, path: str, sealed_in_this_launch: float) -> None:
        state = self._state
        if not sealed_in_this_launch and path in state.sealed_at:  # it is resumed, and may not be the newest
            state.step_seconds = self._earlier_steps
            self._lose_steps_after(min(state.sealed_at[path], self._earlier_steps))
            return
        known = {**state.sealed_at, path: self._earlier_steps + sealed_in_this_launch}
        state.sealed_at = dict(list(known.items())[-_CHECKPOINTS_REMEMBERED:])

    def _lose_steps_after(self, kept: float) -> None:
        state = self._state
        state.repeated_seconds += max(state.step_seconds - kept, 0)
        self._earlier_steps = state.step_seconds = state.sealed_seconds = kept


def _is_meant_to_train(state: JobState) -> bool:
    return state.phase in (*ACTIVE, "interrupted") and not state.is_queued and state.cause != SPARE
