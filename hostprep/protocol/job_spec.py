"""What the supervisor is told about a job: job.json, written when the job is deployed."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, field
from typing import Any, Literal, TypedDict

from hostprep.protocol.formats import parse_record
from hostprep.protocol.job_options import CheckpointOptions, JobOptions
from hostprep.protocol.keyword_dataclass import dataclass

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
    def of(cls, token: str) -> Start:
        found = re.fullmatch(r"(.*?)(?: from-step=(\d+))?( force)?( accept-changes)?", token, re.DOTALL)
        assert found is not None
        return cls(found[1], None if found[2] is None else int(found[2]), bool(found[3]), bool(found[4]))


class Replacement(TypedDict):
    time: float
    old: str
    new: str
    rank: int
    reason: str


@dataclass(kw_only=True)
class JobSpec(JobOptions, CheckpointOptions):
    """The job file's options, and what the controller has worked out for one node."""

    name: str
    command: list[str]
    env: dict[str, str]
    python: str  # the job's interpreter; its folder leads PATH
    workdir: str
    output_dir: str
    state_dir: str  # the job's user owns it; it holds state.json and the runtime
    files: dict[str, str]  # name -> text, written into state_dir before the launch
    hosts: list[str]  # the job's nodes in rank order
    deadlines: dict[str, int | None] = field(default_factory=dict)  # activity -> seconds without progress
    code_archive: str | None = None  # a .tar.gz to unpack into workdir
    secrets_file: str | None = None  # a JSON object of their values; without one, they are inherited
    rank: int = 0
    peer_port: int | None = None  # on the first node, where the supervisors meet
    gpus: list[str] = field(default_factory=list)  # as CUDA_VISIBLE_DEVICES would name them, in rank order
    site: dict[str, Any] = field(default_factory=dict)  # what the checks are to expect and to pass over
    save_every: int | Literal["auto"] | None = None
    adds_saves: bool = False  # at the automatic interval, where the job file does not set one
    builders: list[str] = field(default_factory=list)  # of the DeepSpeed operators that it will need
    offloads_optimizer: bool = False  # so the node shares its cores out among the ranks
    datasets: str | None = None  # a folder that a container gets too, if it is there
    inherited: list[str] = field(default_factory=list)  # the unit's variables that it gets too
    setup: list[str] = field(default_factory=list)  # a command to run before the first launch
    requires: dict[str, Any] = field(default_factory=dict)  # of the node
    peer_key_file: str | None = None  # the secret with which the supervisors sign their messages
    resumes_itself: bool = False  # `resume: self`
    resume_checkpoints: str | None = None  # the pattern of the script's own, as the job file has it
    resume_args: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # the script and its own, without the launcher's
    doubles_dollars: bool = False  # the launcher takes a single one for a variable's
    can_resume: bool | None = None  # whether hostprep can resume it; None until it has run
    assignments: list[str] = field(default_factory=list)  # of --set, which the other fields already reflect
    job_file: dict[str, Any] = field(default_factory=dict)  # as it was read, for `job replace`
    code_digest: str = ""
    replacements: list[Replacement] = field(default_factory=list)
    # The rest is for a job with several nodes, or with spares.
    host: str = ""  # this one's name
    deployment: str = ""  # the id of the command that deployed it to all of them
    addresses: dict[str, str] = field(default_factory=dict)  # by host
    # What of `command`, `env` and `files` names this node's rank or a node's address, with marks for those.
    template: dict[str, Any] = field(default_factory=dict)
    rank_mark: str = ""
    spares: list[str] = field(default_factory=list)
    by_hand: list[str] = field(default_factory=list)  # those of them that only `job replace` gives a rank
    spares_port: int = 0  # on which each host tells the others of itself

    @property
    def pool(self) -> list[str]:
        return [*self.hosts, *self.spares]

    @property
    def own_name(self) -> str:
        return self.host or self.hosts[self.rank]

    @property
    def is_spare(self) -> bool:
        return self.host in self.spares

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str | bytes, source: str) -> JobSpec:
        spec = parse_record(cls, text, source, VERSION)
        # A stored description may have a bucket as rclone's connection string.
        for scheme, stored in (("s3://", ":s3,env_auth=true:"), ("gs://", ":gcs,env_auth=true:")):
            if spec.copy_to and spec.copy_to.startswith(stored):
                spec.copy_to = scheme + spec.copy_to[len(stored) :]
        return spec


def is_folder(copy_to: str) -> bool:
    return copy_to.startswith("/")
