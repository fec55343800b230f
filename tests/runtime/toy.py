"""A tiny Trainer for the scripts that tests write. Each step goes to steps.log, with its rate and rows."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

OUT = os.environ.get("HOSTPREP_OUTPUT_DIR", "")
SEEN = []


class Line(torch.nn.Linear):
    def __init__(self, seed=0, width=2):
        if seed is not None:
            torch.manual_seed(seed)
        super().__init__(width, 1)

    def forward(self, x, labels):
        SEEN.extend(x[:, 0].long().tolist())
        x = torch.nn.functional.pad(x / 50, (0, self.in_features - 2)).to(self.weight.dtype)
        return {"loss": (super().forward(x).squeeze(-1) - labels).square().mean()}


def rows_of(numbers):
    return [{"x": torch.tensor([float(n), 20]), "labels": torch.tensor(n % 7 / 7)} for n in numbers]


def once(name):
    mark = Path(f"{name}.log")
    if mark.exists():
        return False
    mark.touch()
    return True


def wait_for_seals(folder):
    while list(Path(folder).glob(".*.saving")):
        time.sleep(0.01)


def note_step(tag, step, rate):
    with open("steps.log", "a") as log:
        log.write(json.dumps({"tag": tag, "step": step, "rate": rate, "rows": SEEN}) + "\n")
    SEEN.clear()


class Steps(TrainerCallback):
    def __init__(self, tag, at):
        self.tag, self.at = tag, at

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.rate = optimizer.param_groups[0]["lr"]

    def on_step_end(self, args, state, control, **_):
        note_step(self.tag, state.global_step, self.rate)
        if (action := self.at.get(state.global_step)) and once(
            f"{self.tag}-{state.global_step}-{args.process_index}"
        ):
            wait_for_seals(args.output_dir)
            action()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def trainer(folder=OUT, tag="a", model=None, rows=range(30), batch=2, at=None, more=None, **settings):
    """`at` says what to do, once, at the end of a step. Settings go by their newest names."""
    defaults = {"max_steps": 10, "save_steps": 2, "learning_rate": 0.01, "max_grad_norm": 0}
    if not hasattr(TrainingArguments, "eval_strategy") and "eval_strategy" in settings:
        settings["evaluation_strategy"] = settings.pop("eval_strategy")
    if not hasattr(TrainingArguments, "train_sampling_strategy") and "train_sampling_strategy" in settings:
        settings[settings.pop("train_sampling_strategy")] = True
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1000}
    args = TrainingArguments(str(folder), per_device_train_batch_size=batch, **defaults | quiet | settings)
    data = rows_of(rows) if isinstance(rows, range) else rows
    made = Trainer(model or Line(), args, train_dataset=data, **more or {})
    made.add_callback(Steps(tag, at or {}))
    return made


def train(*positional, **settings):
    made = trainer(*positional, **settings)
    made.train()
    with open("weights.log", "a") as log:
        values = [value for weight in made.model.parameters() for value in weight.flatten()[:4].tolist()]
        log.write(json.dumps([settings.get("tag", "a"), values]) + "\n")
    return made.model
