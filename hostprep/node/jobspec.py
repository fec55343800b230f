"""What the supervisor is told about a job: job.json, written when the job is deployed."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hostprep.node.causes import Action
from hostprep.node.formats import parse_record

VERSION = 1

# The unit does not restart after this status: the supervisor has already spent the job's retries.
EXIT_GAVE_UP = 70


@dataclass(frozen=True)
class Start:
    """One start by a user, and what they asked of it. Its token is kept in the job's `start` file."""

    id: str = ""
    from_step: int | None = None
    force: bool = False  # the first launch does not wait for the health checks
    accept_changes: bool = False  # go on although the settings differ from the run's record

    @property
    def token(self) -> str:
        words = [self.id]
        if self.from_step is not None:
            words.append(f"from-step={self.from_step}")
        if self.force:
            words.append("force")
        if self.accept_changes:
            words.append("accept-changes")
        return " ".join(words)

    @classmethod
    def of(cls, token: str) -> "Start":
        found = re.fullmatch(r"(.*?)(?: from-step=(\d+))?( force)?( accept-changes)?", token, re.DOTALL)
        assert found is not None
        return cls(found[1], None if found[2] is None else int(found[2]), bool(found[3]), bool(found[4]))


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
    secrets_file: str | None = None  # a JSON object of their values; without one, they are inherited
    secrets: list[str] = field(default_factory=list)  # the variables' names
    webhook: str | None = None  # the secret that holds its address
    rank: int = 0
    peer_port: int | None = None  # on the first node, where the supervisors meet
    gpus: list[str] = field(default_factory=list)  # as CUDA_VISIBLE_DEVICES would name them, in rank order
    pin: bool = False
    repairs: int = 0  # like retries, for failures that need the node mended
    actions: dict[str, Action] = field(default_factory=dict)  # by cause, in place of the usual ones
    ignore_checks: list[str] = field(default_factory=list)
    site: dict[str, Any] = field(default_factory=dict)  # what the checks are to expect and to pass over
    diverged_after: int | None = None
    save_every: int | Literal["auto"] | None = None
    keep: int | None = None
    copy_to: str | None = None
    builders: list[str] = field(default_factory=list)  # of the DeepSpeed operators that it will need
    image: str | None = None
    volumes: list[str] = field(default_factory=list)  # that a container gets besides the job's folders
    datasets: str | None = None  # one more, if it is there
    inherited: list[str] = field(default_factory=list)  # the unit's variables that it gets too
    setup: list[str] = field(default_factory=list)  # a command to run before the first launch
    requires: dict[str, Any] = field(default_factory=dict)  # of the node
    peer_key_file: str | None = None  # the secret with which the supervisors sign their messages
    resumes_itself: bool = False  # `resume: self`
    can_resume: bool | None = None  # whether hostprep can resume it; None until it has run

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str | bytes, source: str) -> "JobSpec":
        return parse_record(cls, text, source, VERSION)
