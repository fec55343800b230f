"""The DeepSpeed presets.

They name no optimizer or scheduler, so the script's own stay in force, and Trainer fills each "auto".
"""

import os
from contextlib import suppress
from itertools import pairwise
from typing import Any

from hostprep.errors import InputError
from hostprep.jobs.file.deepspeed_file import DeepSpeedFile, section
from hostprep.jobs.file.schema import Job

_CPU = {"device": "cpu", "pin_memory": True}
_BUCKETS = {"reduce_bucket_size": 200_000_000, "allgather_bucket_size": 200_000_000}
_ZERO2 = {"stage": 2, "overlap_comm": True, "contiguous_gradients": True, **_BUCKETS}
_ZERO3 = {
    "stage": 3,
    "overlap_comm": True,
    "contiguous_gradients": True,
    "reduce_bucket_size": "auto",
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
    # Without this, save_model() leaves shards that from_pretrained() cannot read.
    "stage3_gather_16bit_weights_on_model_save": True,
}
_ZERO_SETTINGS = {
    "zero1": {"stage": 1, **_BUCKETS},
    "zero2": _ZERO2,
    "zero2-offload": {**_ZERO2, "offload_optimizer": _CPU},
    "zero3": _ZERO3,
    "zero3-offload": {**_ZERO3, "offload_optimizer": _CPU, "offload_param": _CPU},
}
# By optimizer: its builder where the state is offloaded, and where it is on a GPU.
_OPTIMIZER_BUILDERS = {
    "adam": ("CPUAdamBuilder", "FusedAdamBuilder"),
    "adamw": ("CPUAdamBuilder", "FusedAdamBuilder"),
    "adagrad": ("CPUAdagradBuilder", None),
    "lamb": (None, "FusedLambBuilder"),
    "lion": ("CPULionBuilder", "FusedLionBuilder"),
}


def builders(config: dict[str, Any], on_gpus: bool) -> list[str]:
    """Of the operators that DeepSpeed would compile for this configuration as the ranks start."""
    zero, optimizer = (section(config, key) for key in ("zero_optimization", "optimizer"))
    devices = {section(zero, key).get("device") for key in ("offload_optimizer", "offload_param")}
    needed = ["AsyncIOBuilder"] if "nvme" in devices else []
    if section(optimizer, "params").get("torch_adam"):
        return needed
    offloaded, fused = _OPTIMIZER_BUILDERS.get(str(optimizer.get("type", "adam")).lower(), (None, None))
    if section(zero, "offload_optimizer").get("device") in ("cpu", "nvme"):
        builder = offloaded
    else:
        builder = fused if optimizer and on_gpus else None
    return [*needed, builder] if builder else needed


def offloads_optimizer(job: Job) -> bool:
    """Whether its steps are taken on the CPU."""
    own = job.accelerate_config or {}
    if own.get("distributed_type") == "FSDP":
        return bool(section(own, "fsdp_config").get("fsdp_offload_params"))
    if job.uses_deepspeed:
        return job.strategy.offloads_optimizer
    # The script's own option, as in `--deepspeed zero3.json`.
    words = [
        part for word in (*(job.settings.command or ()), *job.settings.args) for part in word.split("=", 1)
    ]
    for option, value in pairwise(words):
        if option.startswith("--deepspeed") and os.path.isfile(job.folder / value):
            with suppress(InputError):
                return DeepSpeedFile.read(job.folder / value).strategy.offloads_optimizer
    return False


def preset(name: str) -> dict[str, Any]:
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": _ZERO_SETTINGS[name],
    }
