"""What makes an ordinary script train as one job on the CPU ranks of a node without a GPU."""

import functools
import os
from typing import Any

from hostprep.protocol.variables import DEVICE_VARIABLE


def hook_training_arguments(module: Any) -> None:
    if not _is_cpu_rank():
        return
    original = module.TrainingArguments.__post_init__

    @functools.wraps(original)
    def post_init(args: Any) -> None:
        args.use_cpu = True
        if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            _start_deepspeed()
        original(args)

    module.TrainingArguments.__post_init__ = post_init


def hook_accelerator(module: Any) -> None:
    if not (_is_cpu_rank() and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"):
        return
    original = module.Accelerator.__init__

    @functools.wraps(original)
    def init(accelerator: Any, *positional: Any, **named: Any) -> None:
        if not module.PartialState._shared_state:
            _start_deepspeed()
            module.PartialState(cpu=True)  # or it counts one process
        original(accelerator, *positional, **named)

    module.Accelerator.__init__ = init


def _is_cpu_rank() -> bool:
    return os.environ.get(DEVICE_VARIABLE) == "cpu" and "LOCAL_RANK" in os.environ


def _start_deepspeed() -> None:
    import deepspeed

    # accelerate ignores DeepSpeed when this is set.
    os.environ.pop("ACCELERATE_USE_CPU", None)
    # ZeRO-3 sizes its shards as the model loads, before Trainer would do this.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def hook_deepspeed_backend(module: Any) -> None:
    """Skip compiling deepspeed_shm_comm, which takes over a minute; gloo does its work."""
    if os.environ.get(DEVICE_VARIABLE) == "cpu":
        module.build_shm_op = lambda: None
