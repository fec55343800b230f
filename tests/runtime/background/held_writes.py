"""For a toy script: a write in the background begins only when something waits for it, or a step later."""

import os
import time

from _hostprep_runtime.background import readers
from _hostprep_runtime.background.writes import Writes
from _hostprep_runtime.reporter import this_rank
from toy import Line
from transformers import TrainerCallback

WAITS, WRITTEN = [], []


def wait(holds, original=readers._wait):
    WAITS.extend(holds)
    original(holds)


def submit(writes, path, task, buffer=None, original=Writes.submit):
    heartbeat, step, waits = this_rank().heartbeat, writes._step, len(WAITS)

    def late():
        while heartbeat.step <= step and len(WAITS) == waits and not os.path.exists("go.log"):
            time.sleep(0.01)
        task()
        WRITTEN.append(path.name)

    original(writes, path, late, buffer)


def wide():
    return Line(width=50_000)


def calling(event, step, action):
    """The `more` of a toy trainer. The action gets the checkpoint of step 2."""

    def call(_, args, state, control, **__):
        if state.global_step == step:
            action(f"{args.output_dir}/checkpoint-2")
            print(f"{event} has ended with {len(WRITTEN)} files written", flush=True)

    return {"callbacks": [type("Reader", (TrainerCallback,), {event: call})()]}


readers._wait, Writes.submit = wait, submit
