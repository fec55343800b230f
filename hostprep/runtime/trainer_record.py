"""A Trainer's record: from the Trainer itself, or from what it stored in a checkpoint."""

import contextlib
import io
import json
import math
import pickle
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import Trainer

from hostprep.runtime import weights
from hostprep.runtime.checkpoints.copies import Reader
from hostprep.runtime.data_reading import summarize
from hostprep.runtime.data_summary import DataSummary
from hostprep.runtime.run_record import (
    GLOBAL_BATCH,
    MODEL,
    OPTIMIZER,
    SCRIPT_SEED,
    SHAPE_OF_OPTIMIZER,
    TRAINED,
    Launch,
    RunRecord,
)

# By the name in TrainingArguments, or in one of TRL's subclasses.
SCHEDULE_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_OTHER_ARGUMENTS = (
    *("seed", "data_seed", "optim_args", "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha"),
    *("train_sampling_strategy", "group_by_length", "dataloader_drop_last", "beta", "loss_type"),
)
_OF_TRAINING = re.compile(r"_act$|activation|rope_type|embedding_type|^use_(rslora|dora)$")
_NOT_OF_TRAINING = re.compile(r"^_|token_id$|label2id|quantization|task_specific|runtime_config")
# One algorithm, whichever kernel runs it.
_ADAMW = re.compile(r"^adamw_(torch|torch_fused|apex_fused)$")


def describe(trainer: Any, trained: Collection[str]) -> Launch:
    args, named = trainer.args, weights.named_weights([trainer.model])
    trainable = {name: weight for name, weight in named.items() if weight.requires_grad}
    batch = _global_batch(trainer)
    settings = {MODEL: weights.shapes_text(named), TRAINED: weights.shapes_text(trainable)}
    settings |= (
        _of_arguments(args)
        | _of_model(trainer.model)
        | weights.layer_settings([trainer.model])
        | {GLOBAL_BATCH: str(batch)}
    )
    if (seed := getattr(trainer, "hostprep_script_seed", None)) is not None:
        settings[SCRIPT_SEED] = str(seed)
    settings |= getattr(trainer, "hostprep_settings", {})

    data = None
    if trainer.train_dataset is not None:
        trainer._set_signature_columns_if_needed()
        used = trainer._signature_columns if args.remove_unused_columns else None
        data = summarize(trainer.train_dataset, trainer.eval_dataset, used or ())
    current = weights.digests(named)
    record = RunRecord(
        settings,
        *_length(args, data.rows if data else None, batch),
        data,
        source=str(getattr(getattr(trainer.model, "config", None), "name_or_path", "")),
        loaded=weights.loaded_digests(named, current),
        inherited=weights.inherited_digests(current, trained),
    )
    return Launch(record, current, named.keys() - trainable.keys())


def _global_batch(trainer: Any) -> int:
    args = trainer.args
    if hasattr(trainer, "get_total_train_batch_size"):
        batch = trainer.get_total_train_batch_size(args)
    else:
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return int(batch // args.world_size if trainer.accelerator.split_batches else batch)


def _length(args: Any, rows: int | None, batch: int) -> tuple[str, int | None]:
    if args.max_steps > 0:
        return f"{args.max_steps} steps", args.max_steps
    steps = math.ceil(args.num_train_epochs * math.ceil(rows / batch)) if rows else None
    return f"{args.num_train_epochs:g} epochs", steps


def _of_arguments(args: Any) -> dict[str, str]:
    values = vars(args)
    found = {name: _text(values[name]) for name in (*SCHEDULE_ARGUMENTS, *_OTHER_ARGUMENTS) if name in values}
    return found | {OPTIMIZER: _ADAMW.sub("adamw", _text(args.optim))}


def _of_model(model: Any) -> dict[str, str]:
    config = getattr(model, "config", None)
    found = _of_config("model", config.to_dict()) if config and hasattr(config, "to_dict") else {}
    for adapter in getattr(model, "peft_config", {}).values():
        found |= _of_config("adapter", vars(adapter))
    return found


def _of_config(owner: str, values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Its numbers, and those of its other values that are known to change the arithmetic."""
    found: dict[str, str] = {}
    for name, value in values.items():
        if not isinstance(name, str) or _NOT_OF_TRAINING.search(name):
            continue
        if isinstance(value, dict):
            found |= _of_config(owner, value, f"{prefix}{name}.")
        elif type(value) in (int, float) or (type(value) in (str, bool) and _OF_TRAINING.search(name)):
            found[f"{owner}'s {prefix}{name}"] = _text(value)
    return found


def _text(value: Any) -> str:
    value = getattr(value, "value", value)
    if value is None or value == {}:
        return "none"
    if type(value) in (int, float):
        return f"{value:.12g}"
    return json.dumps(value, sort_keys=True, default=str) if isinstance(value, (dict, list)) else str(value)


class TrainerCheckpoints:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # ZeRO keeps the weights in the optimizer's state, so one cannot be loaded without the other.
        self.cannot_change: tuple[str, ...] = SHAPE_OF_OPTIMIZER if trainer.is_deepspeed_enabled else ()

    def saved_here(self, read: Reader) -> bool:
        args = _stored_arguments(read)
        own = Path(self._trainer.args.output_dir).absolute()
        return args is None or Path(args.output_dir).absolute().parts[-2:] == own.parts[-2:]

    def record_of(self, read: Reader, world_size: int, current: RunRecord) -> RunRecord:
        record = RunRecord()
        for owner, name in (("model", "config.json"), ("adapter", "adapter_config.json")):
            record.settings |= _of_config(owner, json.loads(read(name) or "{}"))
        if (args := _stored_arguments(read)) is None:
            return record
        batch = args.per_device_train_batch_size * max(args._n_gpu, 1) * args.gradient_accumulation_steps
        if not getattr(args.accelerator_config, "split_batches", False):
            batch *= world_size
        record.settings |= _of_arguments(args)
        is_plain = all(
            getattr(type(self._trainer), name) is getattr(Trainer, name)
            for name in ("get_train_dataloader", "_get_train_sampler")
        )
        if _global_batch(self._trainer) == self._trainer.args.train_batch_size * (
            self._trainer.args.gradient_accumulation_steps * self._trainer.args.world_size
        ):  # and so no ranks share a batch
            record.settings[GLOBAL_BATCH] = str(batch)
        state, rows = (
            json.loads(read("trainer_state.json") or "{}"),
            current.data.rows if current.data else None,
        )
        if rows and is_plain and state.get("epoch") and not args.auto_find_batch_size:
            about = round(state["global_step"] / state["epoch"] * batch)
            if abs(about - rows) > batch + rows // 100:
                record.data = DataSummary(about)
        record.length, record.steps = _length(args, rows, batch)
        return record


class _Stored:
    """Stands in for any class in a pickle, so that none of the pickle's code runs."""

    def __new__(cls, *arguments: Any, **_: Any) -> "_Stored":
        made = super().__new__(cls)
        if len(arguments) == 1:
            vars(made)["value"] = arguments[0]  # a member of an enumeration
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Stored


def _stored_arguments(read: Reader) -> Any:
    with contextlib.suppress(
        AttributeError, KeyError, StopIteration, TypeError, pickle.PickleError, zipfile.BadZipFile
    ):
        archive = zipfile.ZipFile(io.BytesIO(read("training_args.bin") or b""))
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _Unpickler(io.BytesIO(archive.read(name))).load()
    return None
