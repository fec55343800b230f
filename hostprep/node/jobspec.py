"""What the supervisor is told about a job: job.json, written when the job is deployed."""

import json
from dataclasses import asdict, dataclass, field

from hostprep.node.formats import parse_versioned

VERSION = 1

# The unit does not restart after this status: the supervisor has already spent the job's retries.
EXIT_GAVE_UP = 70


@dataclass(frozen=True)
class JobSpec:
    name: str
    command: list[str]
    env: dict[str, str]
    python: str  # the job's interpreter; its folder leads PATH
    workdir: str
    output_dir: str
    state_dir: str  # the job's user owns it; it holds state.json and the runtime
    files: dict[str, str]  # name -> text, written into state_dir before the launch
    hosts: list[str]  # the job's nodes in rank order
    retries: int  # failures in a row, with no new checkpoint between them, before giving up
    stop_timeout: int  # seconds that a stop may take to save
    runtime: bool  # whether to hook into transformers.Trainer
    deadlines: dict[str, int | None] = field(default_factory=dict)  # activity -> seconds without progress
    code_archive: str | None = None  # a .tar.gz to unpack into workdir
    secrets_file: str | None = None  # a JSON object of further environment variables

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str | bytes, source: str) -> "JobSpec":
        fields = parse_versioned(text, source, VERSION)
        del fields["version"]
        return cls(**fields)
