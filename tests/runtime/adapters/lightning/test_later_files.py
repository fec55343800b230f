"""The script's own files, written in the background."""

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.adapters.lightning.conftest import INTERPRETER

pytestmark = pytest.mark.training

SLOW_DISK = """
class Wide(Net):
    def __init__(self):
        super().__init__()
        self.net[0], self.net[2] = torch.nn.Linear(2, 9000), torch.nn.Linear(9000, 1)
if "HOSTPREP_STATE_DIR" in os.environ:
    from _hostprep_runtime.adapters.torch.staging import StagedArchive
    def write(staged, target, original=StagedArchive.write):
        time.sleep(0.3)
        original(staged, target)
        print("wrote in the background", flush=True)
    StagedArchive.write = write
"""
DUE = """
from _hostprep_runtime.checkpoints.save_interval import SaveTimer
from _hostprep_runtime.reporter import this_rank
SaveTimer.is_due = lambda *_, **__: this_rank().heartbeat.step in (2, 4, 5)
"""


def files_of(job):
    return sorted(path.name for path in (job.out / "checkpoints").iterdir())


def test_the_best_files_are_those_of_a_run_without_hostprep(job, alone):
    code = f"""{SLOW_DISK}
best = ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
made = trainer(best, max_epochs=5, at={{20: kill}})
model = fit(made, Wide(), validation=held_out())
note(loss=made.test(model, held_out(), ckpt_path="best", verbose=False))
"""
    job.finish(code, retries=1)
    plain = alone(code)
    assert "wrote in the background" in job.output
    assert (job.weights, job.noted(), files_of(job)) == (plain.weights, plain.noted(), files_of(plain))


@pytest.mark.full
def test_every_rank_that_reads_the_file_at_once_finds_the_new_one(job):
    code = f"""{SLOW_DISK}
class Reads(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step in (2, 4):
            path = OUT / "checkpoints/last.ckpt"
            assert os.path.exists(path) and torch.load(path)["global_step"] == trainer.global_step
fit(trainer(every(2, save_last=True), Reads(), devices=2, strategy="ddp"), Wide())
"""
    assert "wrote in the background" in job.finish(code, command=[INTERPRETER, "train.py"]).output


def test_a_forked_process_that_reads_the_file_at_once_finds_the_new_one(job):
    code = f"""{SLOW_DISK}
class Reads(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step in (2, 4) and os.fork() == 0:
            step = torch.load(OUT / "checkpoints/last.ckpt")["global_step"]
            print(f"read step {{step}} at step {{trainer.global_step}}", flush=True)
            os._exit(0)
        if trainer.global_step in (2, 4):
            os.wait()
fit(trainer(every(2, save_last=True), Reads()), Wide())
"""
    assert (
        job.finish(code).output.count("read step 2 at step 2")
        == job.output.count("read step 4 at step 4")
        == 1
    )


def test_a_callback_may_hand_the_best_file_to_a_running_process(job):
    code = f"""{SLOW_DISK}
import subprocess
uploader = subprocess.Popen(["xargs", "-n1", "ls"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
class Uploads(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            assert uploader.communicate(trainer.checkpoint_callback.best_model_path)[0].endswith(".ckpt\\n")
fit(trainer(every(2), Uploads()), Wide())
"""
    assert "wrote in the background" not in job.finish(code).output


def test_a_trainer_without_checkpointing_resumes_from_an_extra_save(job, alone):
    fit = "fit(trainer(enable_checkpointing=False, at={7: kill}), Wide())"
    job.finish(SLOW_DISK + DUE + fit, retries=1, adds_saves=True)
    assert (steps_in(job.out), job.weights) == ([12], alone(SLOW_DISK + fit).weights)
    assert "/checkpoint-5" in job.output


@pytest.mark.parametrize(
    ("hook", "said"),
    [
        ("on_save_checkpoint(self, trainer, model, _): model.half().float()", "has changed the weights"),
        ("on_train_start(self, trainer, model): self.mean = Net()", "Own holds a copy of the weights"),
    ],
)
def test_a_script_that_extra_saves_would_disturb_gets_none(job, alone, hook, said):
    fit = f"class Own(pl.Callback):\n    def {hook}\nfit(trainer(Own(), enable_checkpointing=False))"
    assert job.finish(DUE + fit, adds_saves=True).weights == alone(fit).weights
    assert (said in job.output, steps_in(job.out)) == (True, [])
