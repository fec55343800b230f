"""The schema of a job file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from hostprep.config.values import (
    Count,
    Line,
    NoneAsEmpty,
    OffAsNone,
    OneOrMany,
    Port,
    Seconds,
    Section,
    Size,
    Text,
    UserName,
    VariableName,
    Word,
    matching,
)

DEEPSPEED_PRESETS = ("zero1", "zero2", "zero2-offload", "zero3", "zero3-offload")
JOB_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"


Deadline = Annotated[Seconds | None, OffAsNone]


class Deadlines(Section):
    start: Deadline = 2 * 3600
    """How long `train()` may be silent before its first step has ended, and in an evaluation."""
    step: Deadline = 1800
    """How long a batch may take, with the callbacks after it."""
    save: Deadline = 3600
    """How long writing a checkpoint may take, and how long sealing it."""


class JobFile(Section):
    name: Annotated[Text, matching(JOB_NAME, "a job name: up to 64 letters, digits, '.', '_' or '-'")]
    """Names the unit, `hostprep-job@NAME.service`."""
    script: Word | None = None
    """A Python file for accelerate to launch. Give one of `script`, `module` and `command`."""
    module: Annotated[Text, matching(r"\w+(\.\w+)*", "a module name")] | None = None
    """A module for accelerate to launch, as with `python -m`."""
    command: Annotated[list[Text], Field(min_length=1)] | None = None
    """A program and its arguments, run once on each node, without accelerate or a shell."""
    args: Annotated[list[Text], Field(default_factory=list)]
    """Arguments, each passed exactly as written."""
    output_dir: Word | None = None
    """Where the job writes; it arrives as `$HOSTPREP_OUTPUT_DIR`. Default: NAME under `training.runs_dir`."""
    python: Word | None = None
    """The interpreter of an environment that is already on the node."""
    requirements: list[Line] | Word | None = None
    """pip requirements to build an environment from, or a file of them. Default: the folder's
    `requirements.txt`, else torch, transformers and accelerate."""
    nodes: Annotated[Count, Field(ge=1)] = 1
    """How many hosts run the job."""
    hosts: Annotated[list[Word], OneOrMany, Field(default_factory=list)]
    """Hosts or groups to take the nodes from, in rank order. Default: the inventory's first."""
    processes: Literal["auto"] | Annotated[Count, Field(ge=1)] = "auto"
    """Processes on each node; `auto` is one for each GPU, or one without any."""
    port: Port = 29500
    """The port on the first node where the ranks meet."""
    deepspeed: Word | None = None
    """`zero1`, `zero2`, `zero2-offload`, `zero3`, `zero3-offload` or a JSON file. Leave out for DDP."""
    user: UserName | None = None
    """An existing user to run as. Default: `training.user`."""
    env: Annotated[dict[VariableName, Text], NoneAsEmpty, Field(default_factory=dict)]
    """Environment variables."""
    secrets: Annotated[list[VariableName], OneOrMany, Field(default_factory=list)]
    """Variables whose values come from your own environment and stay out of plans and logs."""
    runtime: bool = True
    """Whether `transformers.Trainer` is hooked for sealed checkpoints, a clean stop and resume."""
    retries: Count = 3
    """Restarts in a row without a new checkpoint before the job counts as failed."""
    stop_timeout: Seconds = 600
    """How long a stop waits for the job to save."""
    deadlines: Annotated[Deadlines, NoneAsEmpty] = Deadlines()
    max_upload: Size = 100 * 2**20
    """The most that the job's folder may hold after ignore files are applied."""

    @field_validator("args", mode="before")
    @classmethod
    def _blank_is_empty(cls, value: object) -> object:
        return [] if value is None or value == {} else value

    @model_validator(mode="after")
    def _consistent(self) -> "JobFile":
        if sum(entry is not None for entry in (self.script, self.module, self.command)) != 1:
            raise ValueError("give exactly one of script, module and command")
        if self.python is not None and self.requirements is not None:
            raise ValueError("give python (an existing environment) or requirements (a new one), not both")
        if self.command is not None and self.deepspeed is not None:
            raise ValueError("deepspeed needs script or module; a command starts its own launcher")
        if both := sorted(set(self.env) & set(self.secrets)):
            raise ValueError(f"{both[0]} is in both env and secrets")
        return self


@dataclass(frozen=True)
class Job:
    """A job file that has been read and whose files were found."""

    settings: JobFile
    path: Path
    requirements: list[str] | None  # None when the job names an existing interpreter
    deepspeed_config: dict[str, object] | None  # the user's own file; None for a preset or DDP

    @property
    def folder(self) -> Path:
        return self.path.parent
