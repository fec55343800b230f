"""The command and the files with which accelerate or torchrun starts a node's ranks."""

import json
import posixpath
from dataclasses import asdict, dataclass, field
from typing import Any

from hostprep.jobs.file.schema import Job
from hostprep.jobs.launch import deepspeed_presets, recipe

_ACCELERATE_FILE = "accelerate.json"
_DEEPSPEED_FILE = "deepspeed.json"
_RECIPE_FILE = "recipe.json"
# Before 1.7, accelerate hands port 0 on to the ranks, which then wait for ever. These are torchrun's
# --standalone and --local-addr, for which accelerate has no option.
_ANY_FREE_PORT = {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}


@dataclass(frozen=True)
class Shape:
    nodes: int
    rank: int  # of this node
    processes: int  # on each node
    gpus: int  # that the job can see on this node
    address: str
    port: int | None  # None: any free one

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes


@dataclass(frozen=True)
class LaunchCommand:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    builders: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # the command that sets up and launches nothing
    doubles_dollars: bool = False  # any further word needs that


def launch_of(job: Job, shape: Shape | None, on_gpus: bool, python: str, state_dir: str) -> LaunchCommand:
    """Without a shape it is the command of one rank, for a scheduler that starts each by itself."""
    settings, env, documents = job.settings, {}, {}
    deepspeed_file = None
    if settings.deepspeed is not None or (settings.recipe and job.deepspeed_file):
        named = job.deepspeed_file
        own = named.config if named else deepspeed_presets.preset(str(settings.deepspeed))
        documents[_DEEPSPEED_FILE] = recipe.completed(own) if settings.recipe else own
        deepspeed_file = posixpath.join(state_dir, _DEEPSPEED_FILE)
    elif not on_gpus and not job.uses_deepspeed:
        # Or each rank believes that it is alone. This would switch DeepSpeed off, so there the
        # runtime sets use_cpu instead.
        env["ACCELERATE_USE_CPU"] = "true"

    if deepspeed_file and (shape is None or settings.launcher == "torchrun"):
        env |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": deepspeed_file}
    if shape is None:
        command, through_torchrun = [python], False
    elif settings.launcher == "torchrun":
        command, through_torchrun = [python, "-m", "torch.distributed.run", *_torchrun_options(shape)], True
    elif settings.accelerate and job.accelerate_config is None:
        command = [python, "-m", "accelerate.commands.launch"]
        command += _accelerate_options(settings.accelerate, shape)
        through_torchrun = shape.world_size > 1
    else:
        documents[_ACCELERATE_FILE] = config = _accelerate_config(job, shape, deepspeed_file)
        through_torchrun = config["distributed_type"] != "NO"
        command = [python, "-m", "accelerate.commands.launch"]
        command += ["--config_file", posixpath.join(state_dir, _ACCELERATE_FILE)]
        command.append("--quiet")  # the launcher's own traceback would bury the script's
    # A file that only `setup` brings may send even one process through torchrun, for DeepSpeed.
    may_use_torchrun = through_torchrun or (settings.accelerate and job.accelerate_config is None)
    if shape and shape.port is None and settings.launcher != "torchrun" and may_use_torchrun:
        env |= _ANY_FREE_PORT

    if through_torchrun:
        # Older releases look every 5 s, and then blame a rank that only lost the one that died.
        command.append("--monitor_interval=0.1")

    words = [str(settings.module or settings.script), *settings.args]
    if settings.recipe:
        documents[_RECIPE_FILE] = asdict(recipe.settings_of(job, deepspeed_file))
        words = [recipe.MODULE, posixpath.join(state_dir, _RECIPE_FILE)]
    if through_torchrun:
        words = [word.replace("$", "$$") for word in words]  # it passes each word through string.Template
    if settings.script is not None:
        command.append("--")
    else:
        command += ["--module", "--"] if shape else ["-m"]
    return LaunchCommand(
        [*command, *words],
        env,
        {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()},
        deepspeed_presets.builders(documents.get(_DEEPSPEED_FILE, {}), on_gpus),
        doubles_dollars=through_torchrun,
    )


def _torchrun_options(shape: Shape) -> list[str]:
    if shape.port is None:
        return ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={shape.processes}"]
    return [
        *(f"--nnodes={shape.nodes}", f"--node-rank={shape.rank}", f"--nproc-per-node={shape.processes}"),
        *(f"--master-addr={shape.address}", f"--master-port={shape.port}"),
    ]


def _accelerate_options(path: str, shape: Shape) -> list[str]:
    """For an accelerate file that only `setup` brings, and that therefore cannot be read here."""
    return [
        *(f"--config_file={path}", f"--num_machines={shape.nodes}", f"--num_processes={shape.world_size}"),
        *(f"--machine_rank={shape.rank}", f"--main_process_ip={shape.address}"),
        *(f"--main_process_port={shape.port or 0}", "--rdzv_backend=static", "--same_network"),
        *("--deepspeed_multinode_launcher=standard", "--quiet"),
    ]


def _accelerate_config(job: Job, shape: Shape, deepspeed_file: str | None) -> dict[str, Any]:
    """A file of the job's own, because accelerate reads the user's default file unless given another."""
    own = dict(job.accelerate_config or {})
    for key in ("gpu_ids", "use_cpu", "mpirun_config"):  # the job's variables see to the devices
        own.pop(key, None)
    # MULTI_GPU only means "through torchrun", also for CPU ranks; MULTI_CPU would need mpirun.
    kind = "MULTI_GPU" if shape.world_size > 1 else "NO"
    if job.uses_deepspeed:
        kind = "DEEPSPEED"
        theirs = {"deepspeed_config_file": deepspeed_file} if deepspeed_file else own.get("deepspeed_config")
        own["deepspeed_config"] = (theirs or {}) | {"deepspeed_multinode_launcher": "standard"}
        if deepspeed_file:
            own.pop("mixed_precision", None)  # accelerate refuses it beside a file
    elif own.get("distributed_type") in ("FSDP", "MEGATRON_LM"):
        kind = own["distributed_type"]
    return own | {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind,
        "num_machines": shape.nodes,
        "num_processes": shape.world_size,
        "machine_rank": shape.rank,
        "main_process_ip": shape.address,
        "main_process_port": shape.port or 0,
        "rdzv_backend": "static",
        "same_network": True,
    }
