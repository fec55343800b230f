"""From a job file and its place in the cluster to what one node's supervisor is told."""

import hashlib
import posixpath
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from hostprep.errors import InputError
from hostprep.jobs.file.resumability import can_resume
from hostprep.jobs.file.schema import Deadlines, Job, JobFile
from hostprep.jobs.launch import dstack_variables, launchers
from hostprep.jobs.launch.deepspeed_presets import offloads_optimizer
from hostprep.jobs.launch.launchers import LaunchCommand, Shape
from hostprep.jobs.launch.setup import with_setup
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.jobs import requirements
from hostprep.protocol.assignment import address_mark
from hostprep.protocol.job_options import CheckpointOptions, JobOptions
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.variables import DEVICE_VARIABLE

_SHORTEST_DEADLINE = 180


@dataclass(frozen=True)
class Placement:
    hosts: list[str]  # the job's nodes in rank order
    rank: int
    main_address: str  # where the others reach the first node
    gpus: list[str]  # that the job can see on this node; none means CPU ranks
    python: str
    workdir: str
    output_dir: str
    state_dir: str
    code_archive: str | None = None
    secrets_file: str | None = None
    peer_key_file: str | None = None
    datasets: str | None = None
    inherited: list[str] = field(default_factory=list)
    check_policy: CheckPolicy = field(default_factory=CheckPolicy)
    addresses: list[str] = field(default_factory=list)  # of the hosts, where there are several
    has_launcher: bool = True  # or a scheduler starts each rank


def job_spec(job: Job, placement: Placement) -> JobSpec:
    settings = job.settings
    shape = _shape(settings, placement)
    launch = _launch(job, placement, shape)
    option = settings.resume_option
    options = settings.model_dump(include=set(JobOptions.__dataclass_fields__))
    options |= settings.checkpoints.model_dump(include=set(CheckpointOptions.__dataclass_fields__))
    options |= {"pin": settings.pin and settings.runtime, "copy_to": copy_target(settings, placement.workdir)}
    return JobSpec(
        **options,
        name=settings.name,
        command=launch.command,
        env=_environment(settings, placement, shape)
        | launch.env
        | job.variables
        | _one_gpu(settings, placement),
        python=placement.python,
        workdir=placement.workdir,
        output_dir=placement.output_dir,
        state_dir=placement.state_dir,
        files=launch.files,
        hosts=placement.hosts,
        deadlines=_deadlines(settings.deadlines),
        code_archive=placement.code_archive,
        secrets_file=placement.secrets_file,
        rank=placement.rank,
        peer_port=settings.ports[1] if shape.nodes > 1 else None,
        gpus=gpus_taken(settings, placement.gpus),
        site=asdict(placement.check_policy),
        save_every=_save_every(settings),
        adds_saves=not settings.recipe and "every" not in settings.checkpoints.model_fields_set,
        builders=launch.builders,
        offloads_optimizer=offloads_optimizer(job),
        datasets=placement.datasets,
        inherited=placement.inherited,
        setup=launch.setup,
        requires=requirements_to_check(settings),
        peer_key_file=placement.peer_key_file,
        resumes_itself=settings.resume == "self",
        resume_checkpoints=option.checkpoints if option else None,
        resume_args=[word.replace("$", "$$") if launch.doubles_dollars else word for word in option.args]
        if option
        else [],
        arguments=[*(settings.command or [str(settings.script or settings.module)]), *settings.args]
        if option
        else [],
        doubles_dollars=bool(option) and launch.doubles_dollars,
        can_resume=can_resume(job),
        assignments=list(job.overrides.assignments),
    )


def with_template(spec: JobSpec, job: Job, placement: Placement) -> JobSpec:
    """So that the node itself can work out its launch for another rank, or other addresses."""
    # A number that none of the user's text can hold, since it comes from all of that.
    mark = 10**15 + int(hashlib.sha256(spec.dumps().encode()).hexdigest()[:12], 16)
    marks = [address_mark(str(mark), rank) for rank in range(len(placement.hosts))]
    is_alone = len(marks) == 1
    marked = job_spec(
        job, placement if is_alone else replace(placement, rank=mark, main_address=marks[0], addresses=marks)
    )
    template: dict[str, Any] = {
        "env": {name: value for name, value in marked.env.items() if value != spec.env[name]},
        "files": {name: text for name, text in marked.files.items() if text != spec.files[name]},
    }
    template |= {"command": marked.command} if marked.command != spec.command else {}
    return replace(spec, template=template, rank_mark=str(mark))


def requirements_to_check(settings: JobFile) -> dict[str, Any]:
    is_ignored = {requirements.CHECK, "all"} & set(settings.ignore_checks)
    return {} if is_ignored else settings.requires.model_dump(exclude_defaults=True)


def _launch(job: Job, placement: Placement, shape: Shape) -> LaunchCommand:
    settings, state_dir = job.settings, placement.state_dir
    if settings.command is not None:
        launch = LaunchCommand([*settings.command, *settings.args])
    else:
        _check_launchable(job, placement, shape)
        # After a set-up it is whichever that has left first on the PATH.
        python = "python" if settings.setup else placement.python
        launched = shape if placement.has_launcher else None
        launch = launchers.launch_of(job, launched, bool(shape.gpus), python, state_dir)
    if settings.dstack_env:
        addresses = placement.addresses or [placement.main_address]
        more = dstack_variables.provided(settings.name, shape, addresses, placement.workdir, state_dir)
        launch = replace(launch, env=launch.env | more.env, files=launch.files | more.files)
    return with_setup(launch, settings, placement.python, state_dir)


def _deadlines(section: Deadlines) -> dict[str, int | None]:
    stated = section.model_fields_set
    shortest = {
        f"shortest_{name}": _SHORTEST_DEADLINE for name in ("start", "step", "save") if name not in stated
    }
    return (
        section.model_dump(exclude={"replace"})
        | shortest
        | ({"silence": section.start} if "start" in stated else {})
    )


def _save_every(settings: JobFile) -> int | Literal["auto"] | None:
    is_set = "every" in settings.checkpoints.model_fields_set
    return "auto" if settings.recipe and not is_set else settings.checkpoints.every


def gpus_taken(settings: JobFile, visible: list[str]) -> list[str]:
    """A rank takes one GPU each. A single process, or a command, may spread over all that it sees."""
    if settings.recipe and settings.processes == 1:
        return visible[:1]
    processes = 1 if settings.processes == "auto" or settings.command else settings.processes
    return visible[:processes] if processes > 1 else visible


def copy_target(settings: JobFile, workdir: str) -> str | None:
    """rclone takes a name for a remote's if it has a colon before any slash."""
    target = settings.checkpoints.copy_to
    if target is None or ":" in target.partition("/")[0]:
        return target
    return posixpath.normpath(posixpath.join(workdir, target))


def _one_gpu(settings: JobFile, placement: Placement) -> dict[str, str]:
    """TRL refuses a lone process that sees several."""
    is_lone = settings.recipe and settings.processes == 1 and len(placement.gpus) > 1
    return {"CUDA_VISIBLE_DEVICES": placement.gpus[0]} if is_lone else {}


def _shape(settings: JobFile, placement: Placement) -> Shape:
    nodes, gpus = len(placement.hosts), len(placement.gpus)
    return Shape(
        nodes=nodes,
        rank=placement.rank,
        processes=max(gpus, 1) if settings.processes == "auto" else settings.processes,
        gpus=gpus,
        address=placement.main_address,
        port=settings.port if nodes > 1 or "port" in settings.model_fields_set else None,
    )


def _check_launchable(job: Job, placement: Placement, shape: Shape) -> None:
    if 0 < shape.gpus < shape.processes:
        raise InputError(
            f"{job.path}: processes is {shape.processes}, and the job has {shape.gpus} GPU(s) "
            f"on {placement.hosts[placement.rank]}",
            "NCCL needs a GPU for each process. Lower processes, or set it to auto.",
        )
    if job.uses_deepspeed and not shape.gpus and not job.settings.runtime:
        raise InputError(
            f"{job.path}: DeepSpeed on a node without a GPU needs hostprep's runtime",
            "Remove `runtime: false` or `deepspeed`.",
        )


def _environment(settings: JobFile, placement: Placement, shape: Shape) -> dict[str, str]:
    # No RANK, LOCAL_RANK or WORLD_SIZE: libraries take those to mean that a launcher has already run.
    env = {
        "HOSTPREP_JOB": settings.name,
        "HOSTPREP_OUTPUT_DIR": placement.output_dir,
        "HOSTPREP_NODES": str(shape.nodes),
        "HOSTPREP_NODE_RANK": str(placement.rank),
        "HOSTPREP_PROCESSES": str(shape.processes),
        DEVICE_VARIABLE: "gpu" if shape.gpus else "cpu",
        "MASTER_ADDR": placement.main_address,
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(settings.stop_timeout),
    }
    if shape.port is not None:
        env["MASTER_PORT"] = str(shape.port)
    if not shape.gpus:
        env["DS_ACCELERATOR"] = "cpu"
        if shape.world_size > 1:
            env["OMP_NUM_THREADS"] = "1"
        if shape.nodes == 1 or placement.main_address.startswith("127."):
            env["GLOO_SOCKET_IFNAME"] = "lo"
    return env
