"""How an attempt has ended, from its output, its exit status, its ranks' own word and the kernel's log."""

import hashlib
import signal
from dataclasses import dataclass, field, replace

from hostprep.node.jobs.causes.diagnosis import Diagnosis, explain, position_in
from hostprep.node.jobs.causes.names import BY_NAME, SYMPTOMS
from hostprep.node.supervisor.failure import Failure
from hostprep.protocol.heartbeat import Heartbeat, RankError

_KEPT_LINES = 80
_FROM_OUTSIDE = (-signal.SIGHUP, -signal.SIGKILL, -signal.SIGTERM)
# Without a step to go by, a command that has run for longer may have got anywhere.
_LONGEST_START_SECONDS = 1800
_NO_CAUSE = ("unknown", "killed")
_NOT_THE_OOM_KILLER = "The OOM killer did not send it, so a user or another program did."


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
    errors: list[RankError] = field(default_factory=list)  # since the last step, the earliest first
    seconds: float = 0  # since the launch
    held_spare_memory: bool = False  # in save buffers or standby ranks
    was_warm: bool = False

    @property
    def stage(self) -> str | None:
        return self.heartbeat.stage if self.heartbeat else None

    def failure(self) -> Failure | None:
        if self.heartbeat and self.stage == "refused":
            return Failure(self.heartbeat.cause or "refused", self.heartbeat.refusal)
        if self.heartbeat and self.stage == "stopped":
            summary = BY_NAME["signalled"].summary
            return Failure("signalled", f"{summary}, and all saved at step {self.heartbeat.step}")
        if self.status == 0 and self.interruption is None:
            return self.unfinished and self._explained(self.unfinished)
        found, how = self._diagnosis(), self.interruption.reason if self.interruption else self._exit()
        last_output = (self.output + self.kernel_log)[-_KEPT_LINES:]
        if self.interruption and not self._overrules_interruption(found):
            remedy = BY_NAME[self.interruption.cause].remedy
            return replace(self.interruption, remedy=remedy, last_output=last_output)
        if found.name not in _NO_CAUSE or (found.name == "unknown" and found.identity):
            how = f"{_told(found)}, and {how}"
        return Failure(found.name, how, found.remedy, last_output, error_id=self._error_id(found))

    def setup_failure(self) -> Failure | None:
        if self.status == 0:
            return None
        reason = self.output[-1].removeprefix("hostprep: ") if self.output else self._exit()
        remedy = "Fix that, and start the job again: the commands before it are not repeated."
        return Failure("refused", reason, remedy, self.output[-_KEPT_LINES:])

    def _explained(self, failure: Failure) -> Failure:
        failure, found = replace(failure, last_output=self.output[-_KEPT_LINES:]), self._diagnosis()
        if failure.cause != "unfinished" or found.name in _NO_CAUSE:
            return failure
        reason, error_id = f"{_told(found)}, and {failure.reason}", self._error_id(found)
        return replace(failure, cause=found.name, reason=reason, remedy=found.remedy, error_id=error_id)

    def _overrules_interruption(self, found: Diagnosis) -> bool:
        """A command that was still running had got over most of what it printed."""
        if found.name in (*SYMPTOMS, "killed"):
            return False
        is_grave = (
            found.action == "repair" or found.name.endswith("out-of-memory") or found.name == "diverged"
        )
        return is_grave or any(found.quote[:100] in error.traceback for error in self.errors)

    def _diagnosis(self) -> Diagnosis:
        if (seen := explain(self.kernel_log)).action == "repair" or seen.name == "host-out-of-memory":
            return seen
        from_ranks = [
            f"[rank{each.rank}]: {line}" for each in self.errors for line in each.traceback.splitlines()
        ]
        found = explain(self.recent_output, from_ranks)
        if self.interruption:
            return found
        # Killed from outside, it has had no time to say anything.
        is_killed = self.status in _FROM_OUTSIDE
        if self.oom_kill and (is_killed or found.name in (*_NO_CAUSE, "peer-lost", "worker-died")):
            return explain(["oom-kill: the OOM killer struck in the job's control group"])
        is_guess = found.name == "host-out-of-memory" and (
            found.is_from_signal or "signal: Killed" in found.quote
        )
        # accelerate does not say that its one process was killed, but that has left train() without a word.
        if found.name == "unknown" and self.has_vanished and self.status > 0:
            return Diagnosis.of(BY_NAME["killed"])
        if is_guess and self.oom_kill is False:
            found = explain([f"exit status {-signal.SIGKILL}"])
        elif is_killed or (self.status < 0 and found.name == "unknown"):
            found = replace(explain([f"exit status {self.status}"]), quote="")
        elif self.status > 128:  # a shell's way to tell of a signal
            found = explain([*self.recent_output, f"exit status {self.status}"], from_ranks)
        is_sigkill = found.name == "killed" and "SIGKILL" in found.summary
        return replace(found, remedy=_NOT_THE_OOM_KILLER) if is_sigkill and self.oom_kill is False else found

    def _error_id(self, found: Diagnosis) -> str:
        # The heartbeat may be a few steps behind.
        steps = [error.step for error in self.errors if error.step is not None]
        step = min(steps) if steps else self.heartbeat and self.heartbeat.step
        if step is None and self.seconds > _LONGEST_START_SECONDS:
            return ""
        error = f"{position_in(self.output) if step is None else step} {found.identity}".encode(
            errors="replace"
        )
        return hashlib.sha256(error).hexdigest()[:16] if found.identity else ""

    def _exit(self) -> str:
        if self.status < 0:
            return f"the command died of signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"the command exited with status {self.status}"


def _told(found: Diagnosis) -> str:
    return f"{found.summary} ({found.quote})" if found.quote else found.summary
