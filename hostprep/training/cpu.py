"""What makes an ordinary script train as one job on the CPU ranks of a node without a GPU."""

import functools
import os
from typing import Any

from .channel import DEVICE_VARIABLE


def hook_training_arguments(module: Any) -> None:
    if os.environ.get(DEVICE_VARIABLE) != "cpu" or "LOCAL_RANK" not in os.environ:
        return
    original = module.TrainingArguments.__post_init__

    @functools.wraps(original)
    def post_init(args: Any) -> None:
        args.use_cpu = True
        if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            import deepspeed

            # accelerate ignores DeepSpeed when this is set.
            os.environ.pop("ACCELERATE_USE_CPU", None)
            # ZeRO-3 sizes its shards as the model loads, before Trainer would do this.
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        original(args)

    module.TrainingArguments.__post_init__ = post_init


def hook_deepspeed_backend(module: Any) -> None:
    """Skip compiling deepspeed_shm_comm, which takes over a minute; gloo does its work."""
    if os.environ.get(DEVICE_VARIABLE) == "cpu":
        module.build_shm_op = lambda: None
