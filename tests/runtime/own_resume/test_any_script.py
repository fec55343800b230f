"""Level 3: what a torch script gets without `resume:`."""

import os
import signal
import stat
import sys
import textwrap

import pytest
import torch

from tests.runtime.own_resume.loop_job import LoopJob
from tests.runtime.toy_job import HERE

pytestmark = pytest.mark.training

PRELUDE = """
import os, signal, sys, tempfile, time, torch
from pathlib import Path
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())

def train(steps):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

def wait_for(name):
    print("waiting for", name, flush=True)
    while not os.path.exists(name):
        time.sleep(0.01)

class During:
    def __init__(self, action):
        self.action = action
    def __reduce__(self):
        self.action()
        return complex, (1,)

KILL = During(lambda: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture
def script(tmp_path, supervisors, warm_python):
    def make(code, **settings):
        command = [sys.executable, "-I", "-S", str(HERE / "warm_python.py"), warm_python, "train.py"]
        job = LoopJob(tmp_path, supervisors, **{"command": command, "resume": None, "args": []} | settings)
        (job.work / "train.py").write_text(PRELUDE + textwrap.dedent(code))
        return job

    return make


@pytest.mark.parametrize("target", ["'ckpt.pt'", "open('ckpt.pt', 'wb')", "Path('link.pt')"])
def test_a_kill_in_a_save_leaves_the_last_one_whole(script, target):
    job = script(
        f"os.symlink('ckpt.pt', 'link.pt')\ntorch.save([1], {target})\ntorch.save([2, KILL], {target})"
    )
    job.fail("killed")
    assert torch.load(job.work / "ckpt.pt") == [1]
    assert sorted(os.listdir(job.work)) == ["ckpt.pt", "link.pt", "train.py"]


def test_a_save_is_otherwise_what_it_is_without_hostprep(script, tmp_path):
    job = script("""
        Path("ckpt.pt").write_text("old"); os.chmod("ckpt.pt", 0o640); os.symlink("ckpt.pt", "link.pt")
        torch.save([1], f="link.pt")
        torch.save([1], "/dev/null")
        with tempfile.NamedTemporaryFile() as file:
            for value in (1, 2):
                torch.save([value], file.name)
                assert torch.load(file) == [value] and not file.seek(0)
        torch.save([1], "other.pt")
        with open("other.pt", "wb") as file:
            torch.save([2], file)
        try: torch.save([1], "missing/ckpt.pt")
        except RuntimeError as error: print(error)
    """).finish()
    torch.save([1], tmp_path / "link.pt")
    assert (job.work / "ckpt.pt").read_bytes() == (tmp_path / "link.pt").read_bytes()
    assert (stat.S_IMODE((job.work / "ckpt.pt").stat().st_mode), (job.work / "link.pt").is_symlink()) == (
        0o640,
        True,
    )
    assert (torch.load(job.work / "other.pt"), "missing does not exist" in job.output) == ([2], True)
    assert sorted(os.listdir(job.work)) == ["ckpt.pt", "link.pt", "other.pt", "train.py"]


@pytest.mark.parametrize("resume", [None, {"checkpoints": "out/step_*"}])
def test_a_stop_lets_a_save_end_and_promises_none(script, resume):
    code = """
        train(3)
        os.makedirs("out/step_3")
        torch.save([During(lambda: wait_for("go"))], "out/step_3/model.pt")
        torch.save([1], "out/step_3/optimizer.pt")
        while True: train(1)
    """
    run = (job := script(code, resume=resume)).launch().wait_for_output("waiting for go")
    run.process.send_signal(signal.SIGTERM)
    run.wait_for_output("waiting for the script's save to end")
    (job.work / "go").touch()
    job.ended("stopped")
    assert torch.load(job.out / "step_3/optimizer.pt") == [1]
    assert (job.sealed, "s to save" in job.output) == ([3] if resume else [], False)
    assert ("steps 4 to" if resume else "last saved at step 3") in job.state.reason or job.state.step == 3


def test_steps_show_and_a_hang_between_them_is_caught(script):
    job = script("train(7); time.sleep(0.6); train(1); wait_for('never')", deadlines={"step": 2}).fail("hang")
    assert (job.state.step, job.state.resume, "level 3" in job.output) == (8, "no", True)


@pytest.mark.full
def test_an_evaluation_or_talkative_work_after_the_steps_is_no_hang(script):
    code = """
        train(2)
        for work in (lambda: model(torch.ones(2)), lambda: print("uploading", flush=True)):
            for _ in range(50): work(); time.sleep(0.1)
    """
    assert script(code, deadlines={"step": 4}).finish().state.restarts == 0


@pytest.mark.full
def test_two_optimizers_that_take_turns_make_one_step(script):
    code = """
        other = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        for _ in range(5): time.sleep(0.15); train(1); other.step()
        torch.save([1], "ckpt.pt")
    """
    assert script(code).finish().state.step == 5


@pytest.mark.full
def test_outputs_are_copied_for_a_script_that_hostprep_cannot_resume(script, copy_folder):
    copy = copy_folder
    code = "Path('final-1.txt').write_text(sys.argv[-1]); Path('other.txt').write_text('1')"
    job = script(code, outputs=["final-*.txt"], checkpoints={"copy_to": str(copy)}, args=["one"]).finish()
    job.finish(from_step=0, args=["two"])
    found = {path.relative_to(copy).parts[1]: path.read_text() for path in copy.rglob("*.txt")}
    assert found == {"_outputs": "two", "_set_aside": "one"}


OWN = """
    first = torch.load(sys.argv[1])["step"] if sys.argv[1:] else 0
    print("going on from step", first)
    os.makedirs("out/last", exist_ok=True)
    for step in range(first + 1, 7):
        train(1)
"""


def test_the_best_is_neither_resumed_from_nor_pruned_and_a_script_may_prune_too(script):
    code = """
        if step % 2: torch.save({}, f"out/best_{step}.pt")
        else: torch.save({"step": step}, f"out/step_{step}.pt")
        if step == 5 and not first: train(1); torch.save(KILL, "elsewhere")
        if step == 6: os.remove("out/step_2.pt")
    """
    resume = {"checkpoints": "out/*.pt", "args": ["{checkpoint}"]}
    job = script(OWN + code, resume=resume, checkpoints={"keep": 1}, retries=1).finish()
    assert (job.starts, job.state.restarts) == ([0, 4], 1)
    assert sorted(path.name for path in job.out.glob("*.pt")) == [
        "best_1.pt",
        "best_3.pt",
        "best_5.pt",
        "step_6.pt",
    ]
    assert sorted(path.name for path in job.store.glob("checkpoint-6/*.pt")) == ["best_5.pt", "step_6.pt"]


@pytest.mark.parametrize(("before", "after", "step"), [("kill()", "", 3), ("", "kill()", 4)])
def test_weights_are_never_sealed_with_the_note_of_the_save_before(script, before, after, step):
    code = f"""
        kill = lambda: step == 4 and torch.save(KILL, "elsewhere")
        torch.save({{"step": step}}, "out/last/model.pt"); {before}
        Path("out/last/meta.json").write_text(str(step)); {after}
        time.sleep(0.01)
    """
    job = script(OWN + code, resume={"checkpoints": "out/last"}).fail("killed")
    sealed = job.store / f"checkpoint-{job.sealed[-1]}/last"
    assert (torch.load(sealed / "model.pt")["step"], (sealed / "meta.json").read_text()) == (step, str(step))


@pytest.mark.full
def test_a_loop_without_an_optimizer_has_its_saves_sealed_one_by_one(script):
    job = script("", resume={"checkpoints": "out/epoch_*"})
    (job.work / "train.py").write_text(
        "import os, torch\nfor epoch in range(3):\n    os.makedirs(f'out/epoch_{epoch}')\n"
        "    for name in ('a', 'b'): torch.save([epoch], f'out/epoch_{epoch}/{name}.pt')\n"
    )
    assert job.finish().sealed == [1, 2, 3]
    assert sorted(path.name for path in job.store.glob("checkpoint-3/epoch_2/*")) == ["a.pt", "b.pt"]
