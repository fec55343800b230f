"""What an Accelerator needs to start DeepSpeed in any job, and to train with any release of it."""

import contextlib
import inspect
from typing import Any

from hostprep.runtime.adapters.accelerate.cpu import is_cpu_rank, wants_deepspeed
from hostprep.runtime.adapters.deepspeed.cpu import start_deepspeed
from hostprep.runtime.adapters.deepspeed.lone_rank import become_lone_rank
from hostprep.runtime.adapters.patching import patch


def hook_accelerator(module: Any) -> None:
    @patch(module.Accelerator, "__init__")
    def init(original: Any, *positional: Any, **named: Any) -> None:
        has_plugin = named.get("deepspeed_plugin") or named.get("deepspeed_plugins")
        if (has_plugin or wants_deepspeed()) and not named.get("cpu"):
            become_lone_rank()
            if is_cpu_rank():
                start_deepspeed()
                state = module.PartialState(cpu=True)  # or it counts one process
                # From 1.0 on it sets the type itself, and may take ours for an earlier Accelerator's.
                if "deepspeed_plugins" not in inspect.signature(original).parameters:
                    state.distributed_type = module.DistributedType.DEEPSPEED
        original(*positional, **named)

    @patch(module.Accelerator, "no_sync")
    def no_sync(original: Any, accelerator: Any, model: Any) -> Any:
        """Older releases ask it of ZeRO-2 and ZeRO-3 too, which DeepSpeed refuses from 0.16 on."""
        is_partitioned = getattr(model, "zero_optimization_partition_gradients", bool)()
        return contextlib.nullcontext() if is_partitioned else original(accelerator, model)
