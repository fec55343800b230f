"""The schema of a job file."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, create_model, field_validator, model_validator

from hostprep.config.values import (
    Line,
    NodePath,
    NoneAsEmpty,
    OffAsNone,
    OneOrMany,
    Port,
    Positive,
    Seconds,
    Section,
    Size,
    Text,
    UserName,
    VariableName,
    Word,
    matching,
)
from hostprep.jobs.file.deepspeed_file import DeepSpeedFile
from hostprep.jobs.file.forms import FORMS, Deadline, Index, Pattern, ResumeArguments
from hostprep.jobs.file.overrides import Overrides
from hostprep.jobs.file.recipe_schema import Recipe
from hostprep.models.strategies import AUTO, DDP, FSDP, PRESETS, Strategy
from hostprep.protocol.job_options import CheckpointOptions, JobOptions

PEER_PORT_OFFSET = 1000
_SHORTEST_GRACE = 10
JOB_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"


def _section_of(options: Any) -> Any:
    keys: dict[str, Any] = {
        key.name: (
            FORMS[key.metadata["form"]],
            Field(getattr(options(), key.name), description=key.metadata["meaning"]),
        )
        for key in fields(options)
    }
    return create_model(options.__name__, __base__=Section, **keys)


if TYPE_CHECKING:  # so that mypy knows the keys

    class _JobOptions(Section, JobOptions): ...

    class _CheckpointOptions(Section, CheckpointOptions): ...

else:
    _JobOptions, _CheckpointOptions = _section_of(JobOptions), _section_of(CheckpointOptions)


def _not_too_short(seconds: int | None) -> int | None:
    if seconds is not None and seconds < _SHORTEST_GRACE:
        raise ValueError(
            f"give at least {_SHORTEST_GRACE}s, in which a node that is cut off can end its ranks"
        )
    return seconds


class Deadlines(Section):
    start: Deadline = 2 * 3600
    """How long the job may be silent while it loads or evaluates. Once set, it holds for any command."""
    step: Deadline = 1800
    """How long a batch may take, with the callbacks after it. Unless it is set, ranks that are plainly
    stuck get as little as 3 minutes."""
    save: Deadline = 3600
    """How long writing a checkpoint may take, and how long the wait for the last one's seal or copy."""
    peer: Deadline = 120
    """How long another node may be silent while no step ends here."""
    replace: Annotated[Deadline, AfterValidator(_not_too_short)] = 900
    """How long a node may be gone before a spare takes its rank. Make it longer than a reboot."""


class CheckpointSettings(_CheckpointOptions):
    every: Annotated[Literal["auto"] | Seconds | None, OffAsNone] = None
    """Also save this long after the last save. `auto`, a recipe's default, sets it from what a save costs.
    Unset, hostprep adds saves at that interval and keeps the newest two of them; `off` adds none."""


class ResumeOption(Section):
    checkpoints: Pattern
    """The file or folder that the script saves its checkpoint to, or a pattern such as `out/step_*`."""
    args: ResumeArguments = []
    """Appended only when a verified checkpoint exists. `{checkpoint}` is its path, `{name}` its name."""


class Pip(Section):
    index: Index | None = None
    """A package index in place of PyPI."""
    wheelhouse: NodePath | None = None
    """A folder of wheels on the node. Without `index`, nothing else is used."""


class Requires(Section):
    gpus: Positive | None = None
    """The least number of GPUs that the job has on each node."""
    gpu_vendor: Literal["nvidia", "amd"] | None = None
    """Who made them."""
    gpu_names: Annotated[list[Word], OneOrMany] = []
    """Models of which each must be one, such as `[H100, H200]`."""
    gpu_memory: Size | None = None
    """The least memory of each. A tenth below any size here will do: hardware shows less than is sold."""
    total_gpu_memory: Size | None = None
    """The least memory of them all."""
    cpus: Positive | None = None
    """The least number of logical CPUs."""
    memory: Size | None = None
    """The least host memory."""
    shared_memory: Size | None = None
    """The least size of `/dev/shm`."""
    disk: Size | None = None
    """The least size of the volume that holds `output_dir`."""


class JobFile(_JobOptions):
    name: Annotated[Text, matching(JOB_NAME, "a job name: up to 64 letters, digits, '.', '_' or '-'")]
    """Names the unit, `hostprep-job@NAME.service`."""
    script: Word | None = None
    """A Python file to launch on every rank. Give one of `script`, `module`, `command` and `recipe`."""
    module: Annotated[Text, matching(r"\w+(\.\w+)*", "a module name")] | None = None
    """A module to launch on every rank, as with `python -m`."""
    command: Annotated[list[Text], Field(min_length=1)] | None = None
    """A program and its arguments, run once on each node, without a launcher or a shell."""
    recipe: Recipe | None = None
    args: Annotated[list[Text], Field(default_factory=list)]
    """Arguments, each passed exactly as written."""
    expand: Annotated[list[VariableName], OneOrMany, Field(default_factory=list)]
    """Variables whose value at the launch replaces `${NAME}` in `args` and `command`."""
    setup: Annotated[list[Text], OneOrMany, Field(default_factory=list)]
    """Shell commands that run once on each node, before the first launch. The job begins in the folder and
    with the variables that they end with."""
    output_dir: Word | None = None
    """Where the job writes; it arrives as `$HOSTPREP_OUTPUT_DIR`. Default: NAME under `training.runs_dir`."""
    python: Word | None = None
    """A virtual environment or conda prefix on the node, or its interpreter. With `image`, the image's."""
    requirements: list[Line] | Word | None = None
    """pip requirements to build an environment from, or a file of them. Default: the folder's
    `requirements.txt`, else torch, transformers and accelerate. What a `recipe` needs is added."""
    pip: Annotated[Pip, NoneAsEmpty] = Pip()
    launcher: Literal["accelerate", "torchrun"] = "accelerate"
    """What starts the ranks of a `script` or `module`."""
    accelerate: Word | None = None
    """An accelerate configuration of your own. The job's nodes, processes and port replace the file's."""
    nodes: Positive = 1
    """How many hosts run the job."""
    hosts: Annotated[list[Word], OneOrMany, Field(default_factory=list)]
    """Hosts or groups to take the nodes from, in rank order. Default: the first that are free."""
    spares: Annotated[list[Word], OneOrMany, Field(default_factory=list)]
    """Hosts or groups that wait with the job installed, and take the rank of a node that is lost."""
    processes: Literal["auto"] | Positive = "auto"
    """Processes on each node; `auto` is one for each GPU, or one without any."""
    requires: Annotated[Requires, NoneAsEmpty] = Requires()
    port: Annotated[Port, Field(le=65535 - PEER_PORT_OFFSET)] = 29500
    """The port on the first node where the ranks meet. Their supervisors meet 1000 above it."""
    deepspeed: Word | None = None
    """`zero1`, `zero2`, `zero2-offload`, `zero3`, `zero3-offload`, a JSON file, or with a `recipe`,
    `auto`. Leave out for DDP."""
    user: UserName | None = None
    """An existing user to run as. Default: `training.user`."""
    env: Annotated[dict[VariableName, Text], NoneAsEmpty, Field(default_factory=dict)]
    """Environment variables."""
    dstack_env: bool = False
    """Whether the job gets the `DSTACK_*` variables that a dstack task would."""
    resume: ResumeOption | Literal["self"] | None = None
    """For a script that hostprep cannot resume by itself: the keys below, or `self` if the command finds its
    own checkpoint or may safely begin again. Without it, such a job is not relaunched once it has saved more
    than logs."""
    checkpoints: Annotated[CheckpointSettings, NoneAsEmpty] = CheckpointSettings()
    deadlines: Annotated[Deadlines, NoneAsEmpty] = Deadlines()
    max_upload: Size = 100 * 2**20
    """The most that the job's folder may hold after ignore files are applied."""

    @field_validator("args", mode="before")
    @classmethod
    def _blank_is_empty(cls, value: object) -> object:
        return [] if value is None or value == {} else value

    @field_validator("resume", mode="plain")
    @classmethod
    def _self_or_option(cls, value: object) -> object:
        """A union would report the errors of both of its forms."""
        if value is None or value == "self":
            return value
        if not isinstance(value, (dict, ResumeOption)):
            raise ValueError("write `self`, or the keys `checkpoints` and `args`")
        return ResumeOption.model_validate(value)

    @property
    def resume_option(self) -> ResumeOption | None:
        return self.resume if isinstance(self.resume, ResumeOption) else None

    @property
    def ports(self) -> tuple[int, int]:
        """Where its ranks meet, and where their supervisors do."""
        return self.port, self.port + PEER_PORT_OFFSET

    @property
    def all_secrets(self) -> list[str]:
        return sorted({*self.secrets, *filter(None, [self.webhook])})

    @model_validator(mode="after")
    def _consistent(self) -> "JobFile":
        if sum(entry is not None for entry in (self.script, self.module, self.command, self.recipe)) != 1:
            raise ValueError("give exactly one of script, module, command and recipe")
        if self.recipe and self.args:
            raise ValueError("a recipe takes no args; the trainer's arguments go in recipe.trainer")
        if self.recipe and not self.runtime:
            raise ValueError("a recipe needs the runtime; remove `runtime: false`")
        if self.deepspeed == AUTO and not self.recipe:
            raise ValueError(
                "`deepspeed: auto` needs a recipe, which names the model; "
                "for a script, `hostprep model fit` says which preset to take"
            )
        if self.python is not None and self.requirements is not None:
            raise ValueError("give python (an existing environment) or requirements (a new one), not both")
        if self.image is not None and self.requirements is not None:
            raise ValueError("give image or requirements, not both: nothing is installed in an image")
        if (self.pip.index or self.pip.wheelhouse) and (self.python or self.image):
            raise ValueError("pip is for an environment that is built from requirements")
        if self.volumes and self.image is None:
            raise ValueError("volumes needs an image; without one the job sees all of the node's folders")
        for key in ("deepspeed", "accelerate", "launcher"):
            if self.command is not None and key in self.model_fields_set and getattr(self, key):
                raise ValueError(f"{key} needs script or module; a command starts its own launcher")
        if self.accelerate is not None and self.launcher != "accelerate":
            raise ValueError("torchrun does not read an accelerate file; leave one of the two out")
        if not self.runtime and self.checkpoints != CheckpointSettings():
            raise ValueError("checkpoints needs the runtime; remove `runtime: false`")
        if self.resume_option and (self.recipe or not self.runtime):
            raise ValueError(
                "a recipe resumes by itself; remove `resume`"
                if self.recipe
                else "resume.checkpoints needs the runtime; remove `runtime: false`"
            )
        if self.resume_option and self.checkpoints.every:
            raise ValueError("checkpoints.every cannot make a script with `resume:` save; use its own option")
        if both := sorted(set(self.env) & set(self.all_secrets)):
            raise ValueError(f"{both[0]} is in both env and secrets")
        return self


@dataclass(frozen=True)
class Job:
    """A job file that has been read and whose files were found."""

    settings: JobFile
    path: Path
    requirements: list[str] | None  # None when the job names an existing interpreter or an image
    deepspeed_file: DeepSpeedFile | None  # the user's own, or that within their accelerate file
    accelerate_config: dict[str, Any] | None = None  # the user's own file, unless `setup` brings it
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def variables(self) -> dict[str, str]:
        """The job's `env`, over the choice of GPUs in its accelerate file."""
        own = self.accelerate_config or {}
        chosen = "" if own.get("use_cpu") else str(own.get("gpu_ids", "all")).strip("[]").replace(" ", "")
        return ({} if chosen in ("all", "None") else {"CUDA_VISIBLE_DEVICES": chosen}) | self.settings.env

    @property
    def uses_deepspeed(self) -> bool:
        own = self.accelerate_config or {}
        return self.settings.deepspeed is not None or own.get("distributed_type") == "DEEPSPEED"

    @property
    def strategy(self) -> Strategy:
        """`auto` must have been settled."""
        if self.deepspeed_file:
            return self.deepspeed_file.strategy
        if self.settings.deepspeed:
            return PRESETS[self.settings.deepspeed]
        return FSDP if (self.accelerate_config or {}).get("distributed_type") == "FSDP" else DDP

    @property
    def folder(self) -> Path:
        return self.path.parent
