"""Why an attempt failed, from its output, its exit status, its ranks' heartbeat and the kernel's log."""

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hostprep.errors import HostprepError
from hostprep.node.jobs import causes
from hostprep.protocol.heartbeat import Heartbeat

_KEPT_LINES = 80
# A command that was still running had got over any exception that it printed.
_NO_GROUND_TO_OVERRULE = (*causes.SYMPTOMS, "killed", "script-error", "exception")
_BY_SIGKILL = re.compile(r"return code = -9|signal: Killed")


@dataclass(frozen=True)
class Failure:
    cause: str
    reason: str
    remedy: str = ""
    last_output: list[str] = field(default_factory=list)
    origin: str = ""  # the other member that it is told of, whom `reason` names

    @classmethod
    def of(cls, name: str, reason: str = "") -> "Failure":
        return cls(name, reason or causes.BY_NAME[name].summary)

    @classmethod
    def of_refusal(cls, error: HostprepError | OSError) -> "Failure":
        if isinstance(error, HostprepError):
            return cls("refused", error.message, error.remedy)
        return cls("refused", f"cannot set the job up: {error}")

    def as_ending(self, phase: str) -> str:
        said = f"{self.reason}. {self.remedy}" if self.remedy else self.reason
        if phase == "failed":
            said += f" [cause: {self.cause}]"
        return f"{phase}: {said}" if said else phase


NO_FAILURE = Failure("", "")
ASKED_TO_STOP = Failure("", "asked to stop")


def blame(failures: Mapping[int, Failure]) -> int:
    """The member at fault: a cause outranks a symptom, and its own word another's. The first wins a tie."""

    def doubt(rank: int) -> tuple[bool, ...]:
        failure = failures[rank]
        return failure.cause in causes.SYMPTOMS, bool(failure.origin), failure.cause in ("peer", "peer-lost")

    return min(failures, key=doubt)


@dataclass(frozen=True)
class Ending:
    status: int  # negative for a signal
    heartbeat: Heartbeat | None
    output: list[str]
    recent_output: list[str]  # what came before the last step cannot be why it died
    kernel_log: list[str]
    oom_kill: bool | None  # None if there was no way to tell
    interruption: Failure | None  # if the supervisor ended it
    has_vanished: bool = False  # its only rank
    unfinished: Failure | None = None  # what an exit status of 0 does not tell

    @property
    def stage(self) -> str | None:
        return self.heartbeat.stage if self.heartbeat else None

    def failure(self) -> Failure | None:
        if self.heartbeat and self.stage == "refused":
            return Failure(self.heartbeat.cause or "refused", self.heartbeat.refusal)
        if self.heartbeat and self.stage == "stopped":
            summary = causes.BY_NAME["signalled"].summary
            return Failure("signalled", f"{summary}, and all saved at step {self.heartbeat.step}")
        if self.status == 0 and self.interruption is None:
            return self.unfinished and self._explained(self.unfinished)
        cause, how = self._cause(), self.interruption.reason if self.interruption else self._exit()
        last_output = (self.output + self.kernel_log)[-_KEPT_LINES:]
        if self.interruption and cause.name in _NO_GROUND_TO_OVERRULE:
            remedy = causes.BY_NAME[self.interruption.cause].remedy
            return replace(self.interruption, remedy=remedy, last_output=last_output)
        if cause.name not in ("unknown", "killed"):
            how = f"{cause.summary} ({cause.evidence[-1]}), and {how}"
        return Failure(cause.name, how, cause.remedy, last_output)

    def setup_failure(self) -> Failure | None:
        if self.status == 0:
            return None
        reason = self.output[-1].removeprefix("hostprep: ") if self.output else self._exit()
        remedy = "Fix that, and start the job again: the commands before it are not repeated."
        return Failure("refused", reason, remedy, self.output[-_KEPT_LINES:])

    def _explained(self, failure: Failure) -> Failure:
        failure, cause = replace(failure, last_output=self.output[-_KEPT_LINES:]), self._cause()
        if failure.cause != "unfinished" or cause.name in ("unknown", "killed"):
            return failure
        reason = f"{cause.summary} ({cause.evidence[-1]}), and {failure.reason}"
        return replace(failure, cause=cause.name, reason=reason, remedy=cause.remedy)

    def _cause(self) -> causes.Cause:
        if (seen := causes.explain(self.kernel_log)).name != "unknown":
            return seen
        cause = causes.explain(self.recent_output)
        if self.interruption:
            return cause
        is_guess = cause.name == "host-out-of-memory" and all(map(_BY_SIGKILL.search, cause.evidence))
        # Killed from outside, it has had no time to say anything.
        is_killed = self.status in (-signal.SIGHUP, -signal.SIGKILL, -signal.SIGTERM)
        if self.oom_kill and (is_killed or cause.name in ("killed", "peer-lost", "unknown")):
            return causes.explain(["oom-kill: the OOM killer struck in the job's control group"])
        # accelerate does not say that its one process was killed, but that has left train() without a word.
        is_killed |= cause.name == "unknown" and self.has_vanished
        return causes.BY_NAME["killed"] if is_killed or (is_guess and self.oom_kill is False) else cause

    def _exit(self) -> str:
        if self.status < 0:
            return f"the command died of signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"the command exited with status {self.status}"
