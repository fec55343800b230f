"""What makes an ordinary script train as one job on the CPU ranks of a node without a GPU."""

import os
from typing import Any

from hostprep.protocol.variables import DEVICE_VARIABLE
from hostprep.runtime.adapters.deepspeed.cpu import start_deepspeed
from hostprep.runtime.adapters.patching import patch


def is_cpu_rank() -> bool:
    return os.environ.get(DEVICE_VARIABLE) == "cpu" and "LOCAL_RANK" in os.environ


def wants_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"


def hook_accelerator(module: Any) -> None:
    def init(original: Any, *positional: Any, **named: Any) -> None:
        if not module.PartialState._shared_state:
            start_deepspeed()
            module.PartialState(cpu=True)  # or it counts one process
        original(*positional, **named)

    if is_cpu_rank() and wants_deepspeed():
        patch(module.Accelerator, "__init__")(init)
