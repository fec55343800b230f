"""Scripts derived from 4.x's examples refuse an output folder that has files but no checkpoint."""

import os
import re
from typing import Any

from hostprep.protocol.checkpoint_folder import SET_ASIDE, STAGES
from hostprep.protocol.paths import ENVIRONMENT_LOCK
from hostprep.runtime.adapters.patching import patch

# What hostprep leaves, and what an attempt does that fails before its first save.
_NO_RESULT = re.compile(
    rf"{SET_ASIDE}|{STAGES}|{ENVIRONMENT_LOCK}|\.(hostprep-.*|restoring|checkpoint-\d+\.saving)"
    r"|runs|logs?|wandb|tensorboard|.*\.log|.*_log\.jsonl|tmp-checkpoint-\d+"
)


def hook_training_arguments(module: Any) -> None:
    if hasattr(module.TrainingArguments, "overwrite_output_dir"):
        patch(module.TrainingArguments, "__post_init__")(_post_init)


def _post_init(original: Any, args: Any) -> None:
    original(args)
    names = os.listdir(args.output_dir) if args.output_dir and os.path.isdir(args.output_dir) else []
    if names and all(map(_NO_RESULT.fullmatch, names)):
        args.overwrite_output_dir = True
