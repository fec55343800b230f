"""Where a job's time has gone, as `job status` tells it."""

from __future__ import annotations

from typing import TypedDict, cast

from hostprep.protocol.job_state import JobState


class TimeSpent(TypedDict):
    """In seconds. Together they are the time since the run began, without any that it was stopped."""

    steps_kept: float
    steps_repeated: float  # lost to a restart
    saving: float  # while the ranks stood still for it
    starting: float  # from a start or a failure to the end of the next step
    waiting: float  # for a repair, a node, a reboot or a hang's deadline
    other: float  # evaluations, the rest of the script, and the step that is under way


def time_spent(state: JobState, since_update: float) -> TimeSpent | None:
    """None until hostprep has seen the job take steps."""
    if not (state.step_seconds or state.repeated_seconds):
        return None
    known = {
        "steps_kept": state.step_seconds,
        "steps_repeated": state.repeated_seconds,
        "saving": state.saving_seconds,
        "starting": state.starting_seconds,
        "waiting": state.waiting_seconds,
    }
    if state.spending:
        known[state.spending] += since_update
    other = max(state.wall_seconds + since_update - sum(known.values()), 0)
    return cast(TimeSpent, known | {"other": other})
