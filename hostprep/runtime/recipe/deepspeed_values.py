"""The values in a DeepSpeed file that the Trainer has too, and compares only once the model has loaded."""

import json
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError

_ARGUMENTS = {
    "gradient_clipping": ("max_grad_norm",),
    "optimizer.params.lr": ("learning_rate",),
    "optimizer.params.betas": ("adam_beta1", "adam_beta2"),
    "optimizer.params.eps": ("adam_epsilon",),
    "optimizer.params.weight_decay": ("weight_decay",),
    "scheduler.params.warmup_max_lr": ("learning_rate",),
    "scheduler.params.warmup_num_steps": ("warmup_steps",),
    "scheduler.params.total_num_steps": ("max_steps",),
}


def with_values_of(path: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the user chose, and those that the file fixes."""
    config, agreed = json.loads(Path(path).read_bytes()), dict(chosen)
    for key, names in _ARGUMENTS.items():
        if (found := _at(config, key)) in (None, "auto"):
            continue
        for name, value in zip(names, found if isinstance(found, list) else [found]):
            if agreed.setdefault(name, value) != value:
                raise RefusalError(
                    f"the DeepSpeed file's {key} is {found}, and the job's {name} is {agreed[name]}. "
                    'Set it to "auto" in the file.'
                )
    _check_zero(config)
    return agreed


def _at(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return config


def _check_zero(config: dict[str, Any]) -> None:
    """By the DeepSpeed that is installed, whose keys differ by version."""
    from deepspeed.runtime.zero.config import get_zero_config
    from pydantic import ValidationError

    try:
        get_zero_config(config)
    except ValidationError as error:
        found = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise RefusalError(f"DeepSpeed refuses its file's zero_optimization: {'; '.join(found)}") from None
