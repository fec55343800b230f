"""A Trainer on the CPU ranks of a node without a GPU, or with DeepSpeed and no launcher."""

from typing import Any

from hostprep.runtime.adapters.accelerate.cpu import is_cpu_rank, wants_deepspeed
from hostprep.runtime.adapters.deepspeed.cpu import start_deepspeed
from hostprep.runtime.adapters.deepspeed.lone_rank import become_lone_rank
from hostprep.runtime.adapters.patching import patch


def hook_training_arguments(module: Any) -> None:
    patch(module.TrainingArguments, "__post_init__")(_post_init)


def _post_init(original: Any, args: Any) -> None:
    uses_deepspeed = args.deepspeed or wants_deepspeed()
    if uses_deepspeed:
        become_lone_rank()
    if is_cpu_rank():
        args.use_cpu = True
        if uses_deepspeed:
            start_deepspeed()
    original(args)
