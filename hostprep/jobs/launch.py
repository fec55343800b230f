"""From a job file and its place in the cluster to the command that one node runs."""

import json
import posixpath
from dataclasses import dataclass

from hostprep.config.job import Job, JobFile
from hostprep.errors import InputError
from hostprep.jobs.deepspeed import preset
from hostprep.node.jobspec import JobSpec
from hostprep.training.channel import DEVICE_VARIABLE

_ACCELERATE_FILE = "accelerate.json"
_DEEPSPEED_FILE = "deepspeed.json"
# torchrun's own 15 minutes would spend a job's retries while a peer is being repaired.
_PEER_WAIT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Placement:
    hosts: list[str]  # the job's nodes in rank order
    rank: int
    main_address: str  # where the others reach the first node
    gpus: int  # on this node; 0 means CPU ranks
    python: str
    workdir: str
    output_dir: str
    state_dir: str
    code_archive: str | None = None
    secrets_file: str | None = None


@dataclass(frozen=True)
class _Shape:
    nodes: int
    processes: int  # on each node
    gpus: int  # that the job can see on this node
    port: int | None  # None: any free one

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes


def job_spec(job: Job, placement: Placement) -> JobSpec:
    settings = job.settings
    shape = _shape(settings, placement)
    env = _environment(settings, placement, shape)
    files: dict[str, str] = {}
    if settings.command is not None:
        command = [*settings.command, *settings.args]
    else:
        _check_launchable(job, placement, shape)
        launcher = _launcher_settings(settings, placement, shape)
        command = _accelerate_command(
            settings, placement, through_torchrun=launcher["distributed_type"] != "NO"
        )
        files[_ACCELERATE_FILE] = _json(launcher)
        if settings.deepspeed is not None:
            own = job.deepspeed_config
            files[_DEEPSPEED_FILE] = _json(preset(settings.deepspeed) if own is None else own)
        elif not shape.gpus:
            # Or each rank believes that it is alone. This would switch DeepSpeed off, so there the
            # runtime sets use_cpu instead.
            env["ACCELERATE_USE_CPU"] = "true"
    return JobSpec(
        name=settings.name,
        command=command,
        env=env | settings.env,
        python=placement.python,
        workdir=placement.workdir,
        output_dir=placement.output_dir,
        state_dir=placement.state_dir,
        files=files,
        hosts=placement.hosts,
        retries=settings.retries,
        stop_timeout=settings.stop_timeout,
        runtime=settings.runtime,
        deadlines=settings.deadlines.model_dump(),
        code_archive=placement.code_archive,
        secrets_file=placement.secrets_file,
    )


def _shape(settings: JobFile, placement: Placement) -> _Shape:
    gpus = placement.gpus
    if (visible := settings.env.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, sum(device.strip() not in ("", "-1") for device in visible.split(",")))
    nodes = len(placement.hosts)
    return _Shape(
        nodes=nodes,
        processes=max(gpus, 1) if settings.processes == "auto" else settings.processes,
        gpus=gpus,
        port=settings.port if nodes > 1 or "port" in settings.model_fields_set else None,
    )


def _check_launchable(job: Job, placement: Placement, shape: _Shape) -> None:
    if 0 < shape.gpus < shape.processes:
        raise InputError(
            f"{job.path}: processes is {shape.processes}, and the job has {shape.gpus} GPU(s) "
            f"on {placement.hosts[placement.rank]}",
            "NCCL needs a GPU for each process. Lower processes, or set it to auto.",
        )
    if job.settings.deepspeed is not None and not shape.gpus and not job.settings.runtime:
        raise InputError(
            f"{job.path}: DeepSpeed on a node without a GPU needs hostprep's runtime",
            "Remove `runtime: false` or `deepspeed`.",
        )


def _environment(settings: JobFile, placement: Placement, shape: _Shape) -> dict[str, str]:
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


def _launcher_settings(settings: JobFile, placement: Placement, shape: _Shape) -> dict[str, object]:
    """A file of the job's own, because accelerate reads the user's default file unless given another."""
    launcher: dict[str, object] = {
        "compute_environment": "LOCAL_MACHINE",
        # MULTI_GPU only means "through torchrun", also for CPU ranks; MULTI_CPU would need mpirun.
        "distributed_type": "MULTI_GPU" if shape.world_size > 1 else "NO",
        "num_machines": shape.nodes,
        "num_processes": shape.world_size,
        "machine_rank": placement.rank,
        "main_process_ip": placement.main_address,
        "main_process_port": shape.port or 0,
        "rdzv_backend": "static",
        "same_network": True,
    }
    if settings.deepspeed is not None:
        launcher["distributed_type"] = "DEEPSPEED"
        launcher["deepspeed_config"] = {
            "deepspeed_config_file": posixpath.join(placement.state_dir, _DEEPSPEED_FILE),
            "deepspeed_multinode_launcher": "standard",
        }
    return launcher


def _accelerate_command(settings: JobFile, placement: Placement, *, through_torchrun: bool) -> list[str]:
    command = [placement.python, "-m", "accelerate.commands.launch"]
    command += ["--config_file", posixpath.join(placement.state_dir, _ACCELERATE_FILE)]
    command.append("--quiet")  # the launcher's own traceback would bury the script's
    if len(placement.hosts) > 1:
        command += ["--rdzv_conf", f"timeout={_PEER_WAIT_SECONDS}"]
    if settings.module is not None:
        command.append("--module")
    words = [str(settings.module or settings.script), *settings.args]
    if through_torchrun:
        # torchrun passes each word through string.Template.
        words = [word.replace("$", "$$") for word in words]
    return [*command, "--", *words]


def _json(document: dict[str, object]) -> str:
    return json.dumps(document, indent=2) + "\n"
