"""Runs the starter script with faults that strike at exact steps, each once.

Usage: faulty.py SCRIPT ARGS..., with $FAULTS such as "kill:3 kill-in-save:8 hold:10".
"""

import contextlib
import os
import random
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import transformers.trainer
from _hostprep_runtime.protocol import manifest
from safetensors.torch import save_file
from transformers import Trainer, TrainerCallback

STATE_DIR = Path(os.environ["HOSTPREP_STATE_DIR"])
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "term": signal.SIGTERM}
KILLS_BEFORE_THIS_LAUNCH = len(list(STATE_DIR.glob("struck-in-save-*")))
SAVE_SECONDS = []
SEAL_MAY_END = threading.Event()


def strikes(kind, step):
    mark = STATE_DIR / f"struck-{kind}-{step}"
    if f"{kind}:{step}" not in os.environ["FAULTS"].split() or mark.exists():
        return False
    if int(os.environ.get("LOCAL_RANK", "0")) != int(os.environ["HOSTPREP_PROCESSES"]) - 1:
        return False
    mark.touch()
    return True


def wait_for_seals(folder):
    while list(Path(folder).glob(".*.saving")):
        time.sleep(0.02)
    time.sleep(0.3)  # for the supervisor to hear of it


class Faults(TrainerCallback):
    def on_prediction_step(self, args, state, control, **kwargs):
        if "EVALUATE_AT" in os.environ:
            print("evaluating", flush=True)
            time.sleep(1)

    def on_step_end(self, args, state, control, **kwargs):
        for kind, number in SIGNALS.items():
            if strikes(kind, state.global_step):
                wait_for_seals(args.output_dir)
                os.kill(os.getpid(), number)
        if strikes("pause", state.global_step):
            wait_for_seals(args.output_dir)
            print(f"pausing at step {state.global_step}", flush=True)
            while not (STATE_DIR / f"go-on-{state.global_step}").exists():
                time.sleep(0.05)
        if state.global_step == 7 and "SLOW_SEAL" in os.environ:
            print("at step 7 there is", *sorted(os.listdir(args.output_dir)), flush=True)
            SEAL_MAY_END.set()
        if state.global_step == int(os.environ.get("POISON_AT", 0)):
            next(kwargs["model"].parameters()).data.fill_(float("nan"))
        if strikes("hold", state.global_step):
            print("holding until a stop is requested", flush=True)
            while not (STATE_DIR / "stop-request").exists():
                time.sleep(0.05)


def save_checkpoint(trainer, *arguments, original=Trainer._save_checkpoint, **options):
    """With $KILLS_IN_SAVES, each launch's second save ends with SIGKILL at a moment that chance picks."""
    if strikes("fill-in-save", trainer.state.global_step):
        filler = Path(trainer.args.output_dir, "filler")
        with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
            while file.write(bytes(2**16)):
                pass
    done = KILLS_BEFORE_THIS_LAUNCH
    if (
        SAVE_SECONDS
        and done < int(os.environ.get("KILLS_IN_SAVES", 0))
        and os.environ["RANK"] == str(done % 2)
    ):
        (STATE_DIR / f"struck-in-save-{done}").touch()
        delay = random.Random(done).uniform(0, SAVE_SECONDS[0])
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        original(trainer, *arguments, **options)
        time.sleep(60)
    began = time.monotonic()
    original(trainer, *arguments, **options)
    SAVE_SECONDS.append(time.monotonic() - began)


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
        if trainer.is_fsdp_enabled:  # with sharded state, Trainer writes no model
            whole = {name: weight.full_tensor() for name, weight in trainer.model.state_dict().items()}
            if trainer.is_world_process_zero():
                Path(folder).mkdir()
                save_file(whole, Path(folder, "model.safetensors"))
        if strikes("kill-after-training", trainer.state.global_step):
            os.kill(os.getpid(), signal.SIGKILL)
    original(trainer, folder, **options)


def init(trainer, *, args, original=Trainer.__init__, **options):
    args.save_total_limit = int(os.environ.get("KEEP", args.save_total_limit))
    if "BY_EPOCH" in os.environ:
        args.save_strategy = args.eval_strategy = "epoch"
        args.max_steps, options["eval_dataset"] = 70, options["train_dataset"][:16]
    if "EVALUATE_AT" in os.environ:
        args.eval_strategy, args.eval_steps = "steps", int(os.environ["EVALUATE_AT"])
        options["eval_dataset"] = options["train_dataset"]
    if batch := os.environ.get("BATCH"):
        args.per_device_train_batch_size = int(batch)
        for layer in options["model"].model.layers:  # other ranks would draw other numbers
            layer.self_attn.attention_dropout = 0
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


if "SLOW_SEAL" in os.environ:
    manifest.fingerprint = lambda path, original=manifest.fingerprint: SEAL_MAY_END.wait() and original(path)
if stand_ins := os.environ.get("FSDP_ON_CPU"):
    runpy.run_path(f"{stand_ins}/fsdp_on_cpu.py")["offer_fsdp"]()
transformers.trainer.DEFAULT_CALLBACKS.append(Faults)
Trainer._save_rng_state, Trainer.save_model = save_rng_state, save_model
Trainer.__init__, Trainer.train, Trainer._save_checkpoint = init, train, save_checkpoint
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
