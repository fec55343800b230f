"""What the supervisor says about a job: state.json, which outlives reboots."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from hostprep.node.formats import parse_versioned

VERSION = 1
FILE_NAME = "state.json"

# "interrupted" is a stop that nobody asked of the job, such as a shutdown: it goes on at the next start.
Phase = Literal["running", "interrupted", "stopped", "finished", "failed"]


@dataclass
class JobState:
    phase: Phase
    start_token: str  # names the `job start` that this state answers
    boot_id: str
    updated: float
    reason: str = ""  # why the last attempt ended, unless it finished
    restarts: int = 0
    failures_in_a_row: int = 0
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    checkpoint: str | None = None  # the newest sealed one
    last_output: list[str] = field(default_factory=list)  # of a failed attempt
    output_dir: str = ""  # the job's setting when `checkpoint` was written
    furthest: dict[str, int] = field(default_factory=dict)  # folder -> highest step sealed since the start

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str | bytes, source: str) -> "JobState":
        fields = parse_versioned(text, source, VERSION)
        del fields["version"]
        return cls(**fields)
