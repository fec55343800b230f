"""Why an attempt has failed, and which member was at fault."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hostprep.errors import HostprepError
from hostprep.node.jobs.causes.names import BY_NAME, SYMPTOMS


@dataclass(frozen=True)
class Failure:
    cause: str
    reason: str
    remedy: str = ""
    last_output: list[str] = field(default_factory=list)
    origin: str = ""  # the other member that it is told of, whom `reason` names
    error_id: str = ""  # equal for the same error at the same step
    is_free: bool = False  # hostprep may have brought it about, and will not in the same way again

    @classmethod
    def of(cls, name: str, reason: str = "") -> "Failure":
        return cls(name, reason or BY_NAME[name].summary)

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
        return failure.cause in SYMPTOMS, bool(failure.origin), failure.cause in ("peer", "peer-lost")

    return min(failures, key=doubt)
