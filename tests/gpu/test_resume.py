"""Kill and resume on the card, at each level. A disturbed run must end with the weights of a calm one."""

import re
import signal
import sys
import zipfile
from pathlib import Path

import pytest

from tests.runtime.runs import ARGS, FAULTY, SCRIPT, resumed_steps, weights

pytestmark = pytest.mark.gpu

LIGHTNING = Path(FAULTY).parent / "adapters/lightning/script.py"
LOOPS = Path(FAULTY).parent / "own_resume/loops.py"


def saved_from(path):
    """The device of the tensors in a file of torch's, without loading torch here. None if it is torn."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return "cuda" if b"cuda:0" in archive.read(name) else "cpu"
    except zipfile.BadZipFile:
        return None


def test_a_trainer_resumes_after_a_kill_in_a_save_and_after_a_stop(new_job, device):
    calm, job = new_job(SCRIPT).start("train.py", *ARGS), new_job(SCRIPT, FAULTY)
    settings = {
        "script": "faulty.py",
        "args": ["train.py", *ARGS],
        "env": {"FAULTS": "kill-in-save:8 hold:10"},
    }
    first = job.run(**settings)
    first.wait_until(lambda: "holding until" in first.output).stop()
    assert (resumed_steps(first), job.state.phase, job.state.step) == ([4], "stopped", 10)
    assert f"runs 1 rank on {device}" in first.output
    second = job.run(**settings).wait()
    assert (resumed_steps(second), weights(second)) == ([10], weights(calm.wait()))


def test_lightning_resumes_after_a_kill_in_a_save(new_job, device):
    calm = new_job(LIGHTNING).start("script.py")
    job = new_job(LIGHTNING)
    run = job.run(script="script.py", env={"KILL_DURING_SAVE": "8"}, retries=1).wait()
    assert "killed during the save of step 8" in run.output
    assert f"Lightning runs 1 rank on {device}" in run.output
    assert (resumed_steps(run), job.state.step, weights(run)) == ([4], 18, weights(calm.wait()))


@pytest.mark.parametrize("kind", ["plain", "accelerate"])
def test_a_script_with_its_own_option_resumes_after_a_kill_in_a_save(new_job, device, kind):
    calm, job = new_job(LOOPS).start("loops.py", "--kind", kind), new_job(LOOPS)
    resume = {
        "checkpoints": "out/ckpt.pt" if kind == "plain" else "out/step_*",
        "args": ["--resume_from", "{checkpoint}"],
    }
    settings = {"script": "loops.py", "args": ["--kind", kind], "env": {"KILL_IN_SAVE": "12"}}
    run = job.run(**settings, resume=resume, retries=1).wait()
    assert re.findall(r"going on from step (\d+)", run.output) == ["0", "8"]
    assert (job.state.step, weights(run)) == (16, weights(calm.wait()))
    assert job.state.checkpoint
    assert saved_from(job.out / ("ckpt.pt" if kind == "plain" else "step_16/optimizer.bin")) == device


def test_a_plain_script_keeps_its_file_through_a_kill_in_a_save_and_its_steps_are_seen(new_job, device):
    calm, alone, job = new_job(LOOPS), new_job(LOOPS), new_job(LOOPS)
    command, fault = [sys.executable, "loops.py"], {"KILL_IN_SAVE": "8"}
    torn = alone.start("loops.py", env=fault)
    job.run(command=command, env=fault).wait(status=1)
    assert (job.state.phase, job.state.cause, job.state.restarts) == ("failed", "killed", 0)
    assert saved_from(job.out / "ckpt.pt") == device
    torn.wait(-signal.SIGKILL)
    assert saved_from(alone.out / "ckpt.pt") is None  # or the kill would prove nothing

    by_hand, run = job.start("loops.py", "--resume_from", "out/ckpt.pt"), calm.run(command=command).wait()
    assert "going on from step 4" in by_hand.wait().output
    assert (calm.state.step, weights(by_hand)) == (16, weights(run))
