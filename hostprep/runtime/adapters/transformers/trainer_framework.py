"""A Trainer as the session sees it. Its record comes from itself, or from a checkpoint's files."""

from __future__ import annotations

import contextlib
import io
import json
import math
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, Trainer

from hostprep.protocol.checkpoint_folder import step_of
from hostprep.runtime.adapters.accelerate.accelerator import AcceleratorFramework
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.adapters.transformers import structure
from hostprep.runtime.checkpoints.copies import ReadFile
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.run.data_reading import summarize
from hostprep.runtime.run.data_summary import DataSummary
from hostprep.runtime.run.record import GLOBAL_BATCH, OPTIMIZER, SHAPE_OF_OPTIMIZER, RunRecord
from hostprep.runtime.run.weights import layer_settings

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


class TrainerFramework(AcceleratorFramework):
    layout = structure

    def __init__(self, trainer: Any) -> None:
        self._trainer, args = trainer, trainer.args
        self.accelerator, self.device = trainer.accelerator, args.device
        self.folder, self.saves = Path(args.output_dir), args.save_strategy != "no"
        self.keep = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        # ZeRO keeps the weights in the optimizer's state, so one cannot be loaded without the other.
        self.cannot_change = SHAPE_OF_OPTIMIZER if trainer.is_deepspeed_enabled else ()

    def models(self) -> list[Any]:
        return [self._trainer.model]

    def describe(self) -> RunRecord:
        trainer, args, batch = self._trainer, self._trainer.args, _stated_batch(self._trainer)
        settings = _of_arguments(args) | _of_model(trainer.model) | layer_settings(self.models())
        settings |= {GLOBAL_BATCH: str(batch)} | getattr(trainer, "hostprep_settings", {})
        data = None
        if trainer.train_dataset is not None:
            trainer._set_signature_columns_if_needed()
            used = trainer._signature_columns if args.remove_unused_columns else None
            data = summarize(trainer.train_dataset, trainer.eval_dataset, used or ())
        source = str(getattr(getattr(trainer.model, "config", None), "name_or_path", ""))
        return RunRecord(settings, *_length(args, data.rows if data else None, batch), data, source)

    def best_step(self, checkpoint: Path) -> int | None:
        return step_of(Path(structure.saved_state(checkpoint).get("best_model_checkpoint") or ""))

    def save_on_each_node(self, checkpoints: Checkpoints) -> None:
        super().save_on_each_node(checkpoints)
        self._trainer.args.save_on_each_node = True
        if not self._trainer.is_deepspeed_enabled:
            # transformers 5.27 writes weights on rank 0 alone, whatever save_on_each_node says.
            PreTrainedModel.should_save_on_this_rank = lambda _model, is_main_process: is_main_process

    def saved_here(self, read: ReadFile) -> bool:
        args = _stored_arguments(read)
        own = Path(self._trainer.args.output_dir).absolute()
        return args is None or Path(args.output_dir).absolute().parts[-2:] == own.parts[-2:]

    def record_of(self, read: ReadFile, world_size: int, current: RunRecord) -> RunRecord:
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
        own = self._trainer.args
        unshared_batch = own.train_batch_size * own.gradient_accumulation_steps * own.world_size
        if _stated_batch(self._trainer) == unshared_batch:
            record.settings[GLOBAL_BATCH] = str(batch)
        state = json.loads(read(structure.STATE_FILE) or "{}")
        rows = current.data.rows if current.data else None
        if rows and is_plain and state.get("epoch") and not args.auto_find_batch_size:
            about = round(state["global_step"] / state["epoch"] * batch)
            if abs(about - rows) > batch + rows // 100:
                record.data = DataSummary(about)
        record.length, record.steps = _length(args, rows, batch)
        return record


def _stated_batch(trainer: Any) -> int:
    """Not one that auto_find_batch_size has left. Before 5.3, train() reads the arguments again."""
    if hasattr(trainer, "_run_epoch") and not trainer.args.auto_find_batch_size:
        return global_batch(trainer)
    with overridden(trainer, _train_batch_size=trainer.args.train_batch_size):
        return global_batch(trainer)


def global_batch(trainer: Any) -> int:
    args = trainer.args
    if hasattr(trainer, "get_total_train_batch_size"):
        batch = trainer.get_total_train_batch_size(args)
    else:
        batch = trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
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


class _Stored:
    """Stands in for any class in a pickle, so that none of the pickle's code runs."""

    def __new__(cls, *arguments: Any, **_: Any) -> _Stored:
        made = super().__new__(cls)
        if len(arguments) == 1:
            vars(made)["value"] = arguments[0]  # a member of an enumeration
        return made


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Stored


def _stored_arguments(read: ReadFile) -> Any:
    with contextlib.suppress(
        AttributeError, KeyError, StopIteration, TypeError, pickle.PickleError, zipfile.BadZipFile
    ):
        archive = zipfile.ZipFile(io.BytesIO(read("training_args.bin") or b""))
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _Unpickler(io.BytesIO(archive.read(name))).load()
    return None
