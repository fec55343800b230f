"""DeepSpeed on the CPU ranks of a node without a GPU."""

import os
from typing import Any

from hostprep.protocol.variables import DEVICE_VARIABLE


def hook_backend(module: Any) -> None:
    """Skip compiling deepspeed_shm_comm, which takes over a minute; gloo does its work."""
    if os.environ.get(DEVICE_VARIABLE) == "cpu":
        module.build_shm_op = lambda: None


def start_deepspeed() -> None:
    import deepspeed

    # accelerate ignores DeepSpeed when this is set.
    os.environ.pop("ACCELERATE_USE_CPU", None)
    # ZeRO-3 sizes its shards as the model loads, before Trainer would do this.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
