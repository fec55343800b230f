"""What each host of a job with spares tells the others."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hostprep.protocol.assignment import Assignment
from hostprep.protocol.job_state import End

# leaving: it may still have ranks of an earlier assignment.  holding: a former member may.
Stage = Literal["", "leaving", "holding", End]
# When a member with a problem is to be replaced.
Urgency = Literal["", "overdue", "at once"]


@dataclass(frozen=True)
class HostState:
    assignment: Assignment
    stage: Stage = ""
    problem: str = ""  # that keeps it from training
    urgency: Urgency = ""
    hears: list[str] = field(default_factory=list)
    overdue: list[str] = field(default_factory=list)  # hosts that it has not heard for the whole grace
    stopped: list[str] = field(default_factory=list)  # members that have said so last
    run: dict[str, Any] = field(default_factory=dict)  # what a spare has to know of the run

    def encoded(self) -> dict[str, Any]:
        return vars(self) | {"assignment": asdict(self.assignment) | {"unreleased": []}}

    @classmethod
    def decoded(cls, fields: dict[str, Any]) -> "HostState":
        known = _known(cls, fields)
        known["assignment"] = Assignment(**_known(Assignment, fields["assignment"]))
        return cls(**known)


def _known(kind: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A spare that was deployed later may run a later release."""
    return {name: value for name, value in fields.items() if name in kind.__dataclass_fields__}
