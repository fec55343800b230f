"""Whatever uses a checkpoint straight after its save finds it whole, and nothing else waits for it."""

import shutil
from pathlib import Path

import pytest

from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in

pytestmark = pytest.mark.training


@pytest.fixture
def held(toy):
    shutil.copy(Path(__file__).with_name("held_writes.py"), toy.work)
    return lambda code, **changes: toy.start(f"from held_writes import *\n{code}", **changes)


def files_written_by_the_end_of(held, event, action, preamble=""):
    code = f"{preamble}\ntrain(model=wide(), max_steps=4, more=calling({event!r}, 2, lambda path: {action}))"
    job = held(code)
    assert job.state.phase == "finished", job.output
    return int(job.output.partition(f"{event} has ended with ")[2].split()[0])


@pytest.mark.parametrize(
    "action",
    [
        "torch.load(f'{path}/optimizer.pt')['state'][0]",
        "safetensors.safe_open(f'{path}/model.safetensors', 'pt').get_tensor('weight')",
        "1 / os.path.getsize(f'{path}/optimizer.pt')",
        "1 / Path(path, 'optimizer.pt').stat().st_size",
        "shutil.copytree(OUT, 'upload')",
        "subprocess.run(['test', '-s', f'{path}/optimizer.pt'], check=True)",
    ],
)
def test_a_later_callback_that_reads_it_waits(held, action):
    assert files_written_by_the_end_of(held, "on_step_begin", action, "import safetensors, subprocess") == 2


@pytest.mark.parametrize(
    ("action", "written"),
    [
        ("Path('ready.log').write_text(path)", 2),
        ("ends[0].sendall(b'ready')", 2),
        ("jobs.put(path)", 2),
        ("pipe.write(path)", 2),
        ("print(path, file=pipe, flush=True)", 2),
        ("threading.Thread(target=pipe.write, args=(path,)).start()", 2),
        ("threading.Event().set()", 2),
        ("print(json.dumps([time.time(), path]), file=open('saves.log', 'a'))", 0),
        ("logging.warning('saved %s', os.path.basename(path))", 0),
    ],
)
def test_on_save_waits_before_it_tells_another_process_but_not_to_log(held, action, written):
    preamble = """
import logging, multiprocessing, socket, threading
ends, jobs, pipe = socket.socketpair(), multiprocessing.Queue(), open(os.pipe()[1], "w")
"""
    assert files_written_by_the_end_of(held, "on_save", action, preamble) == written


def test_a_forked_reader_waits(held):
    preamble = """
def read(path):
    if (pid := os.fork()) == 0:
        os._exit(int(not os.path.getsize(f"{path}/optimizer.pt")))
    Path("go.log").touch()
    assert os.waitpid(pid, 0)[1] == 0
"""
    assert files_written_by_the_end_of(held, "on_step_begin", "read(path)", preamble) == 2


def test_a_subclass_that_announces_its_save_waits(held):
    job = held("""
import toy
class Announcing(toy.Trainer):
    def _save_checkpoint(self, *given, **named):
        super()._save_checkpoint(*given, **named)
        Path("ready.log").touch()
        print(f"announced step {self.state.global_step} with", len(WRITTEN))
toy.Trainer = Announcing
train(model=wide(), max_steps=4)
""")
    assert "announced step 2 with 2" in job.output


def test_the_best_model_is_loaded_whole_after_an_early_stop(held):
    job = held("""
from safetensors.torch import load_file
class Stops(TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        control.should_training_stop = True
best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
model = train(model=wide(), more={"eval_dataset": rows_of(range(4)), "callbacks": [Stops()]}, **best)
assert WRITTEN and torch.equal(load_file(f"{OUT}/checkpoint-2/model.safetensors")["weight"], model.weight)
""")
    assert (job.state.phase, job.state.step) == ("finished", 2), job.output


def test_a_failed_write_reaches_the_status_and_is_never_resumed(toy):
    code = """
        import errno
        from _hostprep_runtime.adapters.torch.staging import StagedArchive
        def write(staged, path, original=StagedArchive.write):
            if "checkpoint-4" in path and once("full"):
                raise OSError(errno.EIO, os.strerror(errno.EIO), path)
            original(staged, path)
        StagedArchive.write = write
        train(model=Line(width=50_000), save_total_limit=1)
    """
    job = toy.start(code)
    assert (job.state.phase, Path(job.state.checkpoint).name) == ("failed", "checkpoint-2")
    assert "Input/output error" in job.state.reason
    assert "checkpoint-4/optimizer.pt in the background failed" in job.output
    assert toy.finish().trained() == list(range(3, 11))
    assert (steps_in(job.out), len(list((job.out / SET_ASIDE).iterdir()))) == ([10], 1)


@pytest.mark.parametrize(
    ("code", "settings", "is_warned"),
    [
        ("from _hostprep_runtime import host_memory\nhost_memory.spare_bytes = lambda: 0", {}, True),
        ("", {"background": False}, False),
    ],
)
def test_without_the_memory_or_the_key_a_save_blocks(held, code, settings, is_warned):
    reader = "calling('on_step_begin', 2, lambda path: torch.load(f'{path}/optimizer.pt'))"
    job = held(f"{code}\ntrain(model=wide(), max_steps=4, more={reader})\nassert not WRITTEN", **settings)
    assert (job.state.phase, "too little memory is free" in job.output) == ("finished", is_warned)
