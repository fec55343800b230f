"""The trainer's arguments: the recipe's own, and those that pass through."""

import dataclasses
import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from trl import SFTConfig

from hostprep.errors import RefusalError
from hostprep.protocol.recipe_settings import RecipeSettings, best_precision
from hostprep.protocol.variables import DEVICE_VARIABLE
from hostprep.runtime.recipe.deepspeed_values import with_values_of

_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
# While one rank downloads or tokenizes, the others wait in a collective. Hangs are the supervisor's to find.
_COLLECTIVE_TIMEOUT = 24 * 3600


def precision_of(settings: RecipeSettings) -> str:
    has_gpu = os.environ.get(DEVICE_VARIABLE) != "cpu" and torch.cuda.is_available()
    has_bf16 = has_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    return best_precision(settings.precisions, has_gpu, has_bf16)


def training_arguments(settings: RecipeSettings, output_dir: Path) -> Any:
    """All but `max_length`, which may depend on the model. The ranks can talk once these are made."""
    precision, is_adapter = precision_of(settings), settings.method != "full"
    own = {
        "output_dir": str(output_dir),
        "run_name": os.environ.get("WANDB_NAME") or os.environ["HOSTPREP_JOB"],
        "deepspeed": settings.deepspeed,  # named here, or ZeRO-3 would load the whole model on each rank
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "packing": settings.packing,
        "per_device_train_batch_size": settings.batch_size,
        "per_device_eval_batch_size": settings.batch_size,
        "gradient_accumulation_steps": settings.gradient_accumulation,
        "activation_checkpointing": settings.gradient_checkpointing and not _fsdp_recomputes(),
        "num_train_epochs": settings.epochs or 1,
        "learning_rate": 2e-4 if is_adapter else 2e-5,
        "report_to": settings.report_to or "none",
        "trust_remote_code": settings.trust_remote_code,
        "save_total_limit": 3,
        "disable_tqdm": True,  # its redrawn bar is a line for each step in a journal
        "ddp_timeout": _COLLECTIVE_TIMEOUT,
        "ddp_find_unused_parameters": False,
    }
    if settings.method == "qlora" and settings.layout == "ddp":
        own["optim"] = "paged_adamw_32bit"
    stated = {
        "max_steps": settings.steps or (settings.epochs and -1),
        "learning_rate": settings.learning_rate,
    }
    passed = passed_through(settings.trainer) | {name: value for name, value in stated.items() if value}
    if settings.deepspeed:
        passed = with_values_of(settings.deepspeed, passed)
    if settings.data.eval:
        own["eval_strategy"] = "epoch" if passed.get("save_strategy") == "epoch" else "steps"
        own["eval_steps"] = passed.get("save_steps", SFTConfig.save_steps)
    elif passed.get("eval_strategy", "no") != "no":
        raise RefusalError("recipe.trainer.eval_strategy needs something to evaluate on, in recipe.data.eval")
    try:
        return SFTConfig(**own | passed)
    except (TypeError, ValueError) as error:
        raise RefusalError(f"recipe.trainer: {error}") from None


def _fsdp_recomputes() -> bool:
    """As an accelerate file may ask. Trainer refuses to checkpoint activations as well."""
    return _SWITCHES.get(os.environ.get("FSDP_ACTIVATION_CHECKPOINTING", "").lower(), False)


def passed_through(typed: dict[str, Any]) -> dict[str, Any]:
    kinds = {field.name: str(field.type) for field in dataclasses.fields(SFTConfig) if field.init}
    for name in typed.keys() - kinds.keys():
        hints = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, kinds, n=1))
        raise RefusalError(f"recipe.trainer: TRL's SFTConfig has no argument {name!r}.{hints}")
    return {name: _converted(name, value, kinds[name]) for name, value in typed.items()}


def _converted(name: str, value: Any, annotation: str) -> Any:
    """Its type decides, so that `no` stays a strategy and `1e3` a run's name."""
    kinds = set(re.findall(r"\w+", re.sub(r"\[.*?\]", "", annotation)))
    if not isinstance(value, str):
        if value is None or kinds & {"dict", "list"}:
            return _guessed(value)
        raise RefusalError(f"recipe.trainer.{name} takes a single value")
    if "bool" in kinds and value.lower() in _SWITCHES:
        return _SWITCHES[value.lower()]
    if kinds & {"int", "float"} and type(number := _guessed(value)) in (int, float):
        if number % 1 == 0:
            return int(number)
        if "float" in kinds:
            return number
    if "str" in kinds:
        return value
    if "list" in kinds:
        return [value]
    wanted = "true or false" if "bool" in kinds else "a number" if "float" in kinds else "a whole number"
    raise RefusalError(f"recipe.trainer.{name} takes {wanted}, not {value!r}")


def _guessed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _guessed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_guessed(inner) for inner in value]
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return json.loads(value.lower())
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+(_\d+)*", value):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return value
