"""DeepSpeed on the CPU ranks of a node without a GPU."""

import os
from typing import Any

from hostprep.protocol.variables import DEVICE_VARIABLE
from hostprep.runtime.adapters.patching import patch


def hook_backend(module: Any) -> None:
    if os.environ.get(DEVICE_VARIABLE) != "cpu":
        return
    module.build_shm_op = lambda: None  # compiling it takes over a minute, and gloo does its work

    @patch(module.TorchBackend, "init_process_group")
    def init(original: Any, self: Any, backend: Any, *more: Any, **named: Any) -> Any:
        return original(self, "gloo" if backend == "nccl" else backend, *more, **named)


def start_deepspeed() -> None:
    import deepspeed

    # accelerate ignores DeepSpeed when this is set.
    os.environ.pop("ACCELERATE_USE_CPU", None)
    # ZeRO-3 sizes its shards as the model loads, before Trainer would do this.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
