"""Whether the ranks that were launched have become one job, on the devices that it was given."""

import os
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.variables import DEVICE_VARIABLE
from hostprep.runtime.compatibility import warn_if_untested
from hostprep.runtime.reporter import this_rank


def check_launch(accelerator: Any, wants_cpu: bool, wants_fsdp: bool) -> None:
    count, kind = accelerator.num_processes, accelerator.distributed_type.value
    warn_if_untested("accelerate", *["deepspeed"] * (kind == "DEEPSPEED"))
    if os.environ.get(DEVICE_VARIABLE) == "gpu" and accelerator.device.type == "cpu" and not wants_cpu:
        raise RefusalError(
            "this node has a GPU, but the job's torch cannot use it. Install a build that suits the GPU and "
            'its driver. To train on the CPUs, set `env: {CUDA_VISIBLE_DEVICES: ""}`.',
            "wrong-build",
        )
    launched = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else count
    if count != launched:
        raise RefusalError(
            f"{launched} processes were launched, but accelerate counts {count}, so each would train alone. "
            "Install a build of torch that can use this node's GPUs, or pass use_cpu=True."
        )
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and kind != "DEEPSPEED":
        raise RefusalError(
            "the job asks for DeepSpeed, but accelerate did not enable it. "
            "Remove ACCELERATE_USE_CPU from the job's environment, or `deepspeed` from the job."
        )
    if (wants_fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true") and kind != "FSDP" and count > 1:
        raise RefusalError(
            "the job asks for FSDP, but accelerate did not enable it, as it never does without a GPU. "
            "Use `deepspeed: zero3`, or leave FSDP out."
        )
    engine = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}.get(kind, "torch")
    this_rank().say(f"{engine} runs {count} rank{'s' * (count > 1)} on {accelerator.device.type}")


def weight_bytes(models: list[Any]) -> int:
    """Of the weights that are trained, which any checkpoint holds."""
    trained = (weight for model in models for weight in model.parameters() if weight.requires_grad)
    return sum(weight.numel() * min(weight.element_size(), 2) for weight in trained)
