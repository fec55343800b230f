"""A Trainer on the CPU ranks of a node without a GPU."""

from typing import Any

from hostprep.runtime.adapters.accelerate.cpu import is_cpu_rank, wants_deepspeed
from hostprep.runtime.adapters.deepspeed.cpu import start_deepspeed
from hostprep.runtime.adapters.patching import patch


def hook_training_arguments(module: Any) -> None:
    if is_cpu_rank():
        patch(module.TrainingArguments, "__post_init__")(_post_init)


def _post_init(original: Any, args: Any) -> None:
    args.use_cpu = True
    if args.deepspeed or wants_deepspeed():
        start_deepspeed()
    original(args)
