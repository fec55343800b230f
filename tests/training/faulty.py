"""Runs the starter script with faults that strike at exact steps, each once.

Usage: faulty.py SCRIPT ARGS..., with $FAULTS such as "kill:3 kill-in-save:8 hold:10".
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import transformers.trainer
from transformers import Trainer, TrainerCallback

STATE_DIR = Path(os.environ["HOSTPREP_STATE_DIR"])


def strikes(kind, step):
    mark = STATE_DIR / f"struck-{kind}-{step}"
    if f"{kind}:{step}" not in os.environ["FAULTS"].split() or mark.exists():
        return False
    if int(os.environ.get("LOCAL_RANK", "0")) != int(os.environ["HOSTPREP_PROCESSES"]) - 1:
        return False
    mark.touch()
    return True


class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if strikes("kill", state.global_step):
            os.kill(os.getpid(), signal.SIGKILL)
        if strikes("freeze", state.global_step):
            os.kill(os.getpid(), signal.SIGSTOP)
        if strikes("hold", state.global_step):
            print("holding until a stop is requested", flush=True)
            while not (STATE_DIR / "stop-request").exists():
                time.sleep(0.05)


def save_rng_state(trainer, folder, original=Trainer._save_rng_state):
    if strikes("kill-in-save", trainer.state.global_step):
        time.sleep(0.5)  # lets any other rank write all of its files
        os.kill(os.getpid(), signal.SIGKILL)
    original(trainer, folder)


def save_model(trainer, folder, original=Trainer.save_model, **options):
    if Path(folder).name == "final":
        engine = trainer.model_wrapped
        stage = engine.zero_optimization_stage() if hasattr(engine, "zero_optimization_stage") else 0
        print(f"{type(engine).__name__}, stage {stage}, {trainer.args.world_size} ranks", flush=True)
        if strikes("kill-after-training", trainer.state.global_step):
            os.kill(os.getpid(), signal.SIGKILL)
    original(trainer, folder, **options)


def init(trainer, *, args, original=Trainer.__init__, **options):
    args.save_total_limit = int(os.environ.get("KEEP", args.save_total_limit))
    if "BY_EPOCH" in os.environ:
        args.save_strategy = args.eval_strategy = "epoch"
        args.max_steps, options["eval_dataset"] = 70, options["train_dataset"][:16]
    if seconds := os.environ.get("EVALUATE_FOR"):
        options["compute_metrics"] = lambda _: time.sleep(int(seconds)) or {}
    original(trainer, args=args, **options)


def train(trainer, original=Trainer.train):
    """Passes what the usual recipes do, which is a half-written checkpoint after a kill in a save."""
    os.makedirs(trainer.args.output_dir, exist_ok=True)
    last = transformers.trainer.get_last_checkpoint(trainer.args.output_dir)
    return original(
        trainer, resume_from_checkpoint={"last": last, "true": True}.get(os.environ.get("RESUME"))
    )


transformers.trainer.DEFAULT_CALLBACKS.append(Faults)
Trainer._save_rng_state, Trainer.save_model = save_rng_state, save_model
Trainer.__init__, Trainer.train = init, train
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
