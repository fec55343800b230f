"""A failure that one of hostprep's own additions may have caused: the job goes on without it, at no cost."""

from dataclasses import replace

from hostprep.node.supervisor.ending import Ending
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.output import say
from hostprep.protocol.job_state import JobState

_FROM_OUTSIDE = ("killed", "signalled", "peer", "peer-lost", "volume")


def without_additions(failure: Failure, ending: Ending, state: JobState) -> Failure:
    is_in_extra_save = bool(ending.heartbeat and ending.heartbeat.is_in_extra_save)
    if failure.cause == "host-out-of-memory" and ending.held_spare_memory and not state.is_short_of_memory:
        state.is_short_of_memory = True
        say("WARNING: going on without save buffers and standby ranks, which took some of the memory")
    elif is_in_extra_save and failure.cause not in _FROM_OUTSIDE and not state.extra_save_failed:
        state.extra_save_failed = True
        say("WARNING: the attempt failed in a save that hostprep had added, so it adds no more")
    elif (
        ending.was_warm
        and failure.cause not in _FROM_OUTSIDE
        and not (ending.heartbeat and ending.heartbeat.step_seconds)
    ):
        say("a warm start has failed before its first step, so the next is a cold one")
    else:
        return failure
    return replace(failure, is_free=True)
