"""What a check concludes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from hostprep.node.snapshot import Snapshot

# unknown: it could not look.  skip: there is nothing to look at.  Neither is ever shown as pass.
Status = Literal["pass", "warn", "fail", "unknown", "skip"]


@dataclass(frozen=True)
class Verdict:
    status: Status
    summary: str
    evidence: list[str] = field(default_factory=list)
    remedy: str = ""


Findings = dict[str, Verdict]  # by the check's id
Check = Callable[[Snapshot], Verdict]
