"""Makes the ranks that hostprep has launched one job for Lightning, or says why they cannot be."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

import torch

from hostprep.errors import RefusalError
from hostprep.protocol.variables import DEVICE_VARIABLE
from hostprep.runtime.reporter import this_rank

_ALL_DEVICES = ("auto", -1, "-1")


def is_a(value: Any, class_name: str) -> bool:
    """By name, since not every release has every strategy."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def fill_in(package: Any, original: Any, trainer: Any, *positional: Any, **named: Any) -> None:
    """`devices` and `num_nodes`, where the script leaves them open."""
    if launched := _launched():
        nodes, processes = launched
        if named.get("devices", "auto") in _ALL_DEVICES:
            named["devices"] = processes
        if named.get("num_nodes", 1) == 1 and _count(named["devices"]) == processes:
            named["num_nodes"] = nodes
        environments = import_module(f"{package.__name__}.plugins.environments")
        plugins = named.get("plugins") or []
        plugins = plugins if isinstance(plugins, list) else [plugins]
        has_own = getattr(named.get("strategy"), "cluster_environment", None) or any(
            isinstance(plugin, environments.ClusterEnvironment) for plugin in plugins
        )
        if not has_own:  # without torchrun, as on Ray, it would work the ranks out by itself
            named["plugins"] = [*plugins, environments.TorchElasticEnvironment()]
    original(trainer, *positional, **named)
    trainer.hostprep_chose_accelerator = named.get("accelerator", "auto") != "auto"


def check_and_fit(original: Any, trainer: Any, *positional: Any, **named: Any) -> Any:
    try:
        _check_ranks(trainer.strategy)
        _check_devices(trainer)
    except RefusalError as refusal:
        this_rank().refuse(refusal)
    return original(trainer, *positional, **named)


def _launched() -> tuple[int, int] | None:
    """The nodes, and the processes on each. None if the script is alone, or Lightning has started it."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
        return None
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    return int(os.environ["WORLD_SIZE"]) // processes, processes


def _count(devices: Any) -> int:
    if isinstance(devices, str) and "," in devices:
        return len(list(filter(str.strip, devices.split(","))))
    return int(devices) if isinstance(devices, (int, str)) else len(devices)


def _check_ranks(strategy: Any) -> None:
    if not (launched := _launched()) or torch.distributed.is_initialized():
        return
    nodes, processes = launched
    if is_a(strategy.launcher, "_MultiProcessingLauncher"):
        raise RefusalError(
            "the script's strategy spawns its own ranks, but the job's launcher has started them already. "
            "Use strategy='ddp', or start the script with `command:`."
        )
    asked = getattr(strategy, "num_nodes", 1), getattr(strategy, "num_processes", 1)
    if asked != launched:
        raise RefusalError(
            f"the job runs {processes} process(es) on each of {nodes} node(s), but the script's Trainer has "
            f"devices={asked[1]} and num_nodes={asked[0]}. Make the job's `processes` and nodes agree with "
            "it, or leave both out of the Trainer."
        )


def _check_devices(trainer: Any) -> None:
    is_on_cpu = trainer.strategy.root_device.type == "cpu"
    has_chosen = getattr(trainer, "hostprep_chose_accelerator", True)
    if os.environ.get(DEVICE_VARIABLE) == "gpu" and is_on_cpu and not has_chosen:
        raise RefusalError(
            "this node has a GPU, but the job's torch cannot use it. Install a build that suits the GPU and "
            'its driver. To train on the CPUs, set `env: {CUDA_VISIBLE_DEVICES: ""}`.',
            "wrong-build",
        )
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and not is_a(
        trainer.strategy, "DeepSpeedStrategy"
    ):
        raise RefusalError(
            "the job asks for DeepSpeed, but Lightning takes that only from the Trainer's `strategy`. "
            "Remove `deepspeed` from the job, and pass a strategy such as 'deepspeed_stage_2'."
        )
