"""Scripts that keep their checkpoints in order by renaming, copying and linking them."""

import sys

import pytest

from tests.runtime.own_resume.loop_job import LoopJob
from tests.runtime.toy_job import HERE

pytestmark = [pytest.mark.training, pytest.mark.full]

SCRIPT = """
import os, shutil, signal, sys, torch
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
os.makedirs("out", exist_ok=True)
def wait_for_clock():
    while os.utime("train.py") or os.path.getmtime("train.py") <= os.path.getmtime("out/model_state.pt"):
        pass
first = torch.load(sys.argv[-1]) if "--resume" in sys.argv else 0
print("going on from step", first, flush=True)
for step in range(first + 1, 21):
    optimizer.step()
    if step in (14, 18) and not os.path.exists(f"killed-{step}"):
        os.mkdir(f"killed-{step}")
        os.kill(os.getpid(), signal.SIGKILL)
    if step % 4 == 0:
        SAVE
"""
LINKED = (
    "torch.save(step, f'out/step_{step}.pt'); os.symlink(f'step_{step}.pt', 'out/new'); "
    "os.replace('out/new', 'out/latest.pt')"
)


def resuming(pattern):
    return {"checkpoints": pattern, "args": ["--resume", "{checkpoint}"]}


@pytest.fixture
def saving(tmp_path, supervisors, warm_python):
    def make(save, pattern):
        command = [sys.executable, "-I", "-S", str(HERE / "warm_python.py"), warm_python, "train.py"]
        job = LoopJob(tmp_path, supervisors, command=command, resume=resuming(pattern), retries=2)
        (job.work / "train.py").write_text(SCRIPT.replace("SAVE", save))
        return job

    return make


@pytest.mark.parametrize(
    ("keep", "name"),
    [
        ("os.replace", "ckpt_prev.pt"),
        ("os.replace", "before.pt"),
        ("shutil.copy", "old.pt"),
        ("shutil.copy", "before.pt"),
        ("shutil.copy", "ckpt_2.pt"),
        ("shutil.copy", "ckpt.pt.1"),
    ],
)
def test_the_save_before_is_not_handed_over_under_its_new_name(saving, keep, name):
    save = f"step > 4 and {keep}('out/ckpt.pt', 'out/{name}'); torch.save(step, 'out/ckpt.pt')"
    job = saving(save, "out/*").finish()
    assert (job.starts, job.state.step) == ([0, 12, 16], 20)


def test_the_match_that_was_written_first_is_handed_over(saving):
    save = "torch.save(step, 'out/model_state.pt'); wait_for_clock(); torch.save(-1, 'out/model.pt')"
    assert saving(save, "out/*").finish().starts == [0, 12, 16]


def test_a_link_that_the_script_moves_is_refused_with_the_pattern_that_resumes(saving):
    job = saving(LINKED, "out/latest.pt").fail("cannot-resume")
    assert (job.starts, '`checkpoints: "out/step_*.pt"`' in job.state.reason) == ([0], True)
    assert job.fail("cannot-resume").starts == [4]
    assert job.finish(resume=resuming("out/step_*.pt")).starts == [8, 12, 16]


def test_a_pattern_that_matches_only_links_does_not_let_the_run_begin_again(saving):
    job = saving(LINKED, "out/latest*").fail("killed")
    assert (job.starts, "out/step_*" in job.state.remedy) == ([0], True)


def test_a_folder_that_the_script_makes_a_link_is_followed(saving):
    save = "step > 4 or (os.rename('out', 'big'), os.symlink('big', 'out')); torch.save(step, 'out/ckpt.pt')"
    assert saving(save, "out/ckpt.pt").finish().starts == [0, 12, 16]
