"""A Trainer script with the habits of real ones. Its first argument picks one; it crashes once where told."""

import os
import sys
import time
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

habit, crash = sys.argv[1:]
out = Path(os.environ["HOSTPREP_OUTPUT_DIR"])


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def crash_at(place):
    mark = Path(os.environ["HOSTPREP_STATE_DIR"], f"crashed-{place}")
    if place in crash.split(",") and not mark.exists():
        mark.touch()
        time.sleep(1)  # for the seal
        raise RuntimeError(place)


class Steps(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print(f"trained {Path(args.output_dir).name}:{state.global_step}")
        crash_at(f"{Path(args.output_dir).name.partition('@')[0]}:{state.global_step}")


def train(folder, callbacks=(), **settings):
    rows = [{"x": torch.ones(1), "labels": torch.zeros(1)}] * 64
    args = TrainingArguments(
        str(folder), max_steps=20, save_steps=2, use_cpu=True, disable_tqdm=True, report_to="none", **settings
    )
    Trainer(
        Line(1, 1), args, train_dataset=rows, eval_dataset=rows[:1], callbacks=[Steps(), *callbacks]
    ).train()


if habit == "stamped":
    train(out / f"run@{time.time()}")
elif habit == "stages":
    train(out / "first")
    train(out / "second")
elif habit == "early":
    never_better = {
        "learning_rate": 0,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
    }
    train(out, [EarlyStoppingCallback(3)], **never_better)
    crash_at("after")
