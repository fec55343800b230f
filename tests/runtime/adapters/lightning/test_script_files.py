"""What the script's own checkpointing writes and reads."""

from pathlib import Path

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.runs import resumed_steps, slow
from tests.runtime.toy_job import sealed_under

pytestmark = pytest.mark.training

# The metric is best after the second epoch, and a logger gives each launch another folder.
BEST = """
    class Scored(Net):
        def on_validation_epoch_end(self):
            self.log("score", float(abs(self.current_epoch - 1)))
    saver = ModelCheckpoint(monitor="score", save_last=LAST, save_weights_only=ONLY_WEIGHTS)
    made = trainer(saver, max_epochs=6, at={20: kill}, logger=pl.loggers.CSVLogger(OUT))
    model = fit(made, Scored(), None, held_out())
    best = Path(saver.best_model_path)
    tested = [made.test(model, held_out(), ckpt_path="best", verbose=False) for _ in range(2)]
    note(name=best.name, is_in_place=best.is_relative_to(made.logger.log_dir), tested=tested)
"""


def best_script(last=False, only_weights=False):
    return BEST.replace("LAST", repr(last)).replace("ONLY_WEIGHTS", repr(only_weights))


@pytest.mark.parametrize("options", [{}, slow({"only_weights": True}), slow({"last": "link"})], ids=str)
def test_the_best_file_outlasts_a_kill_and_the_machine(job, alone, options, copy_folder):
    code, copy = best_script(**options), str(copy_folder)
    undisturbed = alone(code)
    assert undisturbed.noted()["name"] == "epoch=1-step=12.ckpt"

    job.finish(code, retries=1, copy_to=copy)
    assert resumed_steps(job) == [18]
    assert (job.weights, job.noted()) == (undisturbed.weights, undisturbed.noted())
    assert steps_in(job.out) == [12, 30, 36]
    best = next(job.out.glob("lightning_logs/version_1/checkpoints/epoch=1*"))
    assert best.samefile(job.out / "checkpoint-12/model.ckpt")

    job.lose_the_machine()
    assert job.finish(copy_to=copy).trained() == []
    assert job.noted() == undisturbed.noted()


@pytest.mark.full
def test_a_best_file_from_the_middle_of_a_step_is_kept_too(job, alone, copy_folder):
    code = """
        saver = ModelCheckpoint(monitor="val_loss")
        made = trainer(saver, max_epochs=1, accumulate_grad_batches=4, val_check_interval=5)
        model = fit(made, None, loader(Rows(16)), held_out())
        note(tested=made.test(model, held_out(), ckpt_path="best", verbose=False))
    """
    copy = str(copy_folder)
    job.finish(code, copy_to=copy).lose_the_machine()

    assert job.finish(copy_to=copy).trained() == []
    assert job.noted() == alone(code).noted()


@pytest.mark.full
@pytest.mark.parametrize(
    ("saver", "keep", "kept"),
    [("", None, [10, 12]), ("save_top_k=-1", None, [2, 4, 6, 8, 10, 12]), ("save_top_k=-1", 3, [8, 10, 12])],
)
def test_retention(job, saver, keep, kept):
    job.finish(f"fit(trainer(every(2, {saver})))", keep=keep)

    assert steps_in(job.out) == kept
    assert len(list(job.out.glob("checkpoints/*"))) == (6 if saver else 1)


@pytest.mark.full
def test_a_file_that_the_script_overwrites_leaves_the_checkpoints_whole(job):
    job.finish("""
        fit(made := trainer(every(4, save_top_k=0, save_last=True)))
        made.save_checkpoint(OUT / "checkpoints/last.ckpt", weights_only=True)
    """)

    assert len(sealed_under(job.out)) == len(steps_in(job.out)) == 2


@pytest.mark.parametrize("step", [2, slow(4)])
def test_a_kill_between_the_scripts_save_and_the_seal(job, alone, step):
    code = f"""
        class Killed(Net):
            def on_train_batch_end(self, *_):
                if self.global_step == {step} and "HOSTPREP_STATE_DIR" in os.environ and once("killed"):
                    wait_for_seals()
                    kill()
        fit(trainer(every(2, save_last=True)), Killed(), ckpt_path="last")
    """
    job.finish(code, retries=1)

    assert job.weights == alone(code).weights
    assert sorted(path.name for path in job.out.glob("checkpoints/*")) == [
        "epoch=1-step=12.ckpt",
        "last.ckpt",
    ]


@pytest.mark.full
def test_the_scripts_own_path_counts_until_there_is_a_checkpoint(job, alone):
    earlier = alone("fit(made := trainer(max_epochs=1)); note(path=made.checkpoint_callback.best_model_path)")
    path = earlier.noted()["path"]
    code = f"fit(trainer(every(2), max_epochs=3, at={{9: kill}}), Net(schedule=by_epoch), ckpt_path={path!r})"
    job.finish(code, retries=1)

    assert f"starting from {path}, as the script asks" in job.output
    assert (job.trained()[0], resumed_steps(job)) == (7, [8])
    assert job.weights == alone(code).weights
    Path(path).unlink()
    assert job.finish().trained() == []
    assert "which is not there" in job.fail("no-checkpoint", from_step=0).state.reason


@pytest.mark.full
def test_hyperparameters_of_any_class_are_loaded(job):
    code = """
        import argparse
        class Configured(Net):
            def __init__(self, config):
                super().__init__()
                self.hparams.config = config
        fit(trainer(at={8: kill}), Configured(argparse.Namespace(folder=Path("data"), temperature=0.5)))
    """
    assert resumed_steps(job.finish(code, retries=1)) == [6]
    reason = job.refuse("settings-changed", code.replace("0.5", "0.7"))
    assert "model's config.temperature: 0.5 -> 0.7" in reason


@pytest.mark.full
def test_a_new_run_does_not_find_the_old_ones_files(job):
    code = """
        found = max(Path("ck").glob("epoch*.ckpt"), default="last")
        trainer(ModelCheckpoint("ck", save_last=True)).fit(Net(), loader(), ckpt_path=found)
    """
    job.finish(code)
    assert job.finish(from_step=0).trained() == list(range(1, 13))


@pytest.mark.full
def test_a_warm_up_among_the_hyperparameters_is_compared(job):
    code = "net = Net(); net.hparams.warmup_steps = 20; fit(trainer(at={8: kill}), net)"
    job.fail("killed", code)
    assert "warmup_steps: 20 -> 3" in job.refuse("settings-changed", code.replace("20", "3"))
