"""The one restart policy: what a failure's cause asks for, and whether the job can still afford it."""

import os
from dataclasses import dataclass, replace

from hostprep.node.jobs.causes.diagnosis import TWICE
from hostprep.node.jobs.causes.names import BY_NAME, UNKNOWN
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.proposal import resume_lines
from hostprep.protocol.job_options import Action
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.resume_pattern import ResumePattern
from hostprep.wording import counted, some_of

# The first pause, which doubles with each failure in a row, and the longest. Less than a second is none.
_PAUSES = {"retry": (0.5, 60), "repair": (15, 900)}
# No step was lost, or another node or a volume answers for it.
_FREE = ("signalled", "peer", "volume")


@dataclass(frozen=True)
class Decision:
    action: Action
    failure: Failure
    pause: int = 0
    budget: str = ""  # such as "retry 1 of 3"

    @property
    def announcement(self) -> str:
        how = "ended" if self.failure.cause == "signalled" else "failed"
        next_step = (self.budget or "this spends no retry") + (f" in {self.pause} s" if self.pause else "")
        return f"attempt {how} because {self.failure.reason}; {next_step} [cause: {self.failure.cause}]"


def decide(spec: JobSpec, state: JobState, failure: Failure) -> Decision:
    """Spends from the budgets in `state`."""
    if obstacle := cannot_resume(spec, state):
        reason, remedy = f"{failure.reason}; {obstacle.reason}", f"{failure.remedy} {obstacle.remedy}".strip()
        return Decision("stop", replace(failure, reason=reason, remedy=remedy))
    if failure.cause in _FREE or failure.is_free:
        return Decision("retry", failure)
    cause, last_error = BY_NAME.get(failure.cause, UNKNOWN), state.last_error
    state.last_error = failure.error_id
    action = spec.actions.get(failure.cause) or ("retry" if cause.is_tried_again else cause.action)
    # Once, it may come from a flaky file system or server.
    if cause.is_tried_again and failure.cause not in spec.actions and failure.error_id == last_error != "":
        return Decision("stop", replace(failure, reason=f"{failure.reason}; {TWICE}"))
    if action == "stop":
        return Decision("stop", failure)
    if action == "retry":
        spent = state.failures_in_a_row = state.failures_in_a_row + 1
    else:
        spent = state.repairs_in_a_row = state.repairs_in_a_row + 1
    allowed = spec.retries if action == "retry" else spec.repairs
    if spent > allowed:
        return Decision("stop", exhausted(failure, spent))
    first, longest = _PAUSES[action]
    pause = int(min(first * 2 ** min(spent - 1, 20), longest))
    return Decision(action, failure, pause, f"{action} {spent} of {allowed}")


def cannot_resume(spec: JobSpec, state: JobState) -> Failure | None:
    files = list(filter(os.path.exists, state.unprotected))
    if spec.resumes_itself or not files:
        return None
    if spec.resume_checkpoints and ResumePattern(spec).matches():
        return None
    lines, start_over = (
        resume_lines(spec, files),
        "Or restart the job with --from-step 0, which sets those files aside.",
    )
    if spec.resume_checkpoints:
        reason = f"resume.checkpoints matches nothing, and another launch could overwrite {some_of(files)}"
        return Failure("cannot-resume", reason, f"What the script wrote suggests `{lines}`. {start_over}")
    return Failure(
        "cannot-resume",
        f"hostprep cannot resume this job, and another launch could overwrite {some_of(files)}",
        f"If the script has an option to resume, add `{lines}` to the job file. If the command finds its own "
        f"checkpoint or may safely begin again, add `resume: self`. {start_over}",
    )


def exhausted(failure: Failure, count: int) -> Failure:
    tally = f" ({counted(count, 'failure')} with no new checkpoint)" if count > 1 else ""
    return replace(failure, reason=failure.reason + tally)
