"""What of a job Ray cannot express, and what it does in another way."""

import itertools
import re
from collections.abc import Iterator

from hostprep.errors import InputError
from hostprep.jobs.file.schema import Job
from hostprep.jobs.launch.recipe import check_batch, check_optimizer, check_rows, data_files
from hostprep.jobs.launch.spec import copy_target
from hostprep.jobs.targets.ray.options import ExportLayout, ExportOptions, Workers
from hostprep.models.strategies import AUTO
from hostprep.protocol.job_spec import is_folder
from hostprep.protocol.ray_export import HOME

_SCHEDULERS_BUSINESS = {
    "user": "the job runs as Ray's user",
    "hosts": "the scheduler chooses the nodes",
    "spares": "the scheduler replaces a lost node",
    "port": "the ranks meet on a free port",
    "pin": "ranks are not pinned to NUMA nodes, since other work may share the node",
    "launcher": "Ray Train starts the ranks",
}


def refuse_the_inexpressible(
    job: Job, options: ExportOptions, layout: ExportLayout, workers: Workers
) -> None:
    for reason, remedy in _obstacles(job, options, layout):
        raise InputError(f"{job.path}: {reason}", remedy)
    if workers.processes:
        check_batch(job, job.settings.nodes * workers.processes)
    check_optimizer(job)
    check_rows(job, is_here=False)


def remarks(job: Job, options: ExportOptions) -> Iterator[tuple[str, str]]:
    settings = job.settings
    yield from ((key, why) for key, why in _SCHEDULERS_BUSINESS.items() if key in settings.model_fields_set)
    if settings.python and not keeps_python(job, options):
        yield "python", "that environment is not on the cluster, so Ray's own must have the job's packages"
    if settings.setup and settings.nodes > 1:
        yield "setup", "it runs once, in the shared folder, and not on each node"
    if not options.is_kuberay:
        return
    if settings.volumes:
        yield "volumes", "they are mounted from each Kubernetes node's own disk"
    if options.gpus is None and settings.processes == "auto" and not settings.requires.gpus:
        yield "processes", "each worker pod asks for one GPU; pass --gpus for more"
    if settings.requires.gpu_names or settings.requires.gpu_memory:
        why = "the GPUs' model and memory are checked at the start; add a nodeSelector to get them"
        yield "requires", why
    if settings.requires.disk is None:
        yield "the volume", "volume.yaml claims a size that hostprep chose; set `requires.disk` for another"


def keeps_python(job: Job, options: ExportOptions) -> bool:
    """Whether `python` names an interpreter that the workers can be expected to have."""
    python = job.settings.python or ""
    return bool(job.settings.image and python) if options.is_kuberay else python.startswith("/")


def _obstacles(job: Job, options: ExportOptions, layout: ExportLayout) -> Iterator[tuple[str, str]]:
    settings = job.settings
    if settings.command:
        yield (
            "Ray starts each rank itself, and a `command` brings its own launcher",
            "Use `script` or `module`.",
        )
    if settings.accelerate:
        yield (
            "an accelerate file is read by accelerate's launcher, which does not run on Ray",
            "Use `deepspeed`, or pass the same settings to the Trainer.",
        )
    if settings.deepspeed == AUTO:
        yield (
            "`deepspeed: auto` chooses by the GPUs, and the cluster's are not known here",
            "Write the preset that `hostprep model fit` names for them.",
        )
    if settings.dstack_env:
        yield (
            "the DSTACK_* variables name nodes, which Ray chooses anew at each restart",
            "Remove `dstack_env`.",
        )
    if "CUDA_VISIBLE_DEVICES" in settings.env:
        yield "Ray gives the job its GPUs", "Remove CUDA_VISIBLE_DEVICES from `env`, and set `processes`."
    if settings.requires.gpu_vendor == "amd":
        yield "exports ask for NVIDIA GPUs only", "Run the job with `hostprep job start`."
    if options.ray_data and not data_files(job):
        yield "--ray-data is for a recipe whose data are files", "Leave it out."
    if options.is_kuberay:
        yield from _obstacles_on_kuberay(job, layout)
        return
    if settings.image:
        yield "a Ray job runs in the cluster's own image", "Export it --to kuberay, or list `requirements`."
    if options.image:
        yield "--image names what a Dockerfile builds", "Export the job --to kuberay, or leave it out."


def _obstacles_on_kuberay(job: Job, layout: ExportLayout) -> Iterator[tuple[str, str]]:
    settings = job.settings
    if settings.pip.wheelhouse:
        yield "pip.wheelhouse is a folder on a node, which `docker build` does not see", "Use pip.index."
    if layout.volume.startswith(HOME):
        yield "a volume cannot be mounted at ~", "Write the path out in full."
    copy_to = copy_target(settings, layout.workdir)
    words = [part for word in settings.args for part in word.split("=", 1)]
    flagged = [pair for pair in itertools.pairwise(words) if re.match("--output.dir /", " ".join(pair))]

    def is_mounted(path: str) -> bool:
        return any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in settings.volumes)

    if copy_to and is_folder(copy_to) and not is_mounted(copy_to):
        remedy = "Name a bucket, or a folder that `volumes` mounts on all nodes."
        if not layout.holds(copy_to):
            yield f"checkpoints.copy_to is {copy_to}, on no volume, and would be lost with the pod", remedy
        elif layout.holds(layout.output_dir):
            yield f"checkpoints.copy_to is no backup: {copy_to} is on the output folder's volume", remedy
    for key, path in (("output_dir", layout.output_dir), *flagged):
        if is_folder(path) and not (layout.holds(path) or is_mounted(path)):
            yield (
                f"{key} is {path}, outside the volume at {layout.volume}, and would be lost with the pod",
                "Give --storage a folder above it.",
            )
