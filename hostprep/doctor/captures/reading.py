"""What a reader makes of one tool's output."""

from dataclasses import dataclass, field
from typing import Any

CUT_SHORT = "it is cut short"


@dataclass(frozen=True)
class Reading:
    kind: str  # as a person would name the output
    sections: dict[str, Any]  # as the probe would have read them
    gaps: list[str] = field(default_factory=list)  # what the output lacks
