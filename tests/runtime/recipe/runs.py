"""A recipe job under the real command, which a test can kill part of the way through."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

from hostprep.jobs.launch.recipe import MODULE
from hostprep.protocol.manifest import FILE_NAME
from tests.node.supervisor.harness import wait_for

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_API_KEY": "unused",
    "WANDB_ERROR_REPORTING": "false",
}


def sums(count):
    return [
        {"instruction": f"Add {n} and {n + 1}.", "response": f"That is {2 * n + 1}."} for n in range(count)
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_job(folder, recipe, name="job", **settings):
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps({"name": name, "python": sys.executable, "recipe": recipe, **settings}))
    return path


def run_job(job, *flags, kill_after=None, status=0, env=OFFLINE):
    """Its output. `kill_after` is a checkpoint: once that is sealed, every rank gets SIGKILL."""
    log, private = job.with_suffix(".log"), job.parent / ".private"
    own = {"XDG_STATE_HOME": str(private), "HF_DATASETS_CACHE": str(private / "datasets")}
    with log.open("w") as output:
        command = [sys.executable, "-m", "hostprep", "job", "run", job, *flags]
        process = psutil.Popen(
            command, env=os.environ | own | env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        if kill_after:
            wait_for(lambda: (kill_after / FILE_NAME).exists() or process.poll() is not None, 600)
            assert process.poll() is None, log.read_text()
            for child in process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if MODULE in child.cmdline()[:4]:
                        child.kill()
        assert process.wait(600) == status, log.read_text()
    finally:
        if process.poll() is None:
            for each in (*process.children(recursive=True), process):
                each.kill()
    return log.read_text()


def logged(checkpoint, key="loss"):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def digest(final):
    (weights,) = final.glob("*.safetensors")
    return hashlib.sha256(weights.read_bytes()).hexdigest()


def reload(final):
    """As a user would; every weight must be found."""
    import peft
    import transformers

    if not (final / "adapter_config.json").exists():
        model, told = transformers.AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
        assert not any(told.values()), told
        return model
    model = peft.AutoPeftModelForCausalLM.from_pretrained(final)
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    return model


def tensorboard_steps(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("train/loss")]


def forget_records(out):
    """As 72ba809 left a run, on a machine that has lost the job's state."""
    shutil.rmtree(out.parents[1] / ".private/hostprep")
    for path in out.glob(f"checkpoint-*/{FILE_NAME}"):
        fields = json.loads(path.read_text())
        for name in ("run_id", "job", "start_id", "record", "progress", "is_finite"):
            del fields[name]
        path.write_text(json.dumps(fields))
