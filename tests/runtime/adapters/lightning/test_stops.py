"""Stops, ends, hangs and divergence."""

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.runs import resumed_steps, slow

pytestmark = pytest.mark.training


@pytest.mark.parametrize("step", [3, slow(5), slow(11)])
def test_a_stop_saves_though_the_script_never_does(job, alone, step):
    code = f"""
        made = trainer(at={{{step}: stop}}, enable_checkpointing=False)
        fit(made, Net(schedule=by_epoch), None, held_out())
        note(reached_its_end=True)
    """
    job.stop(code)
    assert steps_in(job.out) == [step + 1]
    assert "has no ModelCheckpoint" in job.output
    assert not (job.work / "note.json").exists()

    assert job.finish().trained() == list(range(step + 2, 13))
    assert job.weights == alone(code).weights
    assert job.finish().trained() == []


@pytest.mark.full
@pytest.mark.parametrize("ranks", ["", "devices=2, strategy='ddp_fork'"])
def test_a_sigterm_saves_and_is_not_the_end(job, alone, ranks):
    code = f"fit(trainer(at={{1: sigterm}}, {ranks}))"
    job.finish(code, retries=2)

    assert resumed_steps(job) == [2]
    assert job.weights == alone(code).weights


@pytest.mark.full
@pytest.mark.parametrize("limit", ["max_epochs=3", "max_steps=6"])
def test_an_urgent_stop_leaves_the_validation_to_the_next_launch(job, alone, limit):
    code = f"""
        class Slow(Net):
            def validation_step(self, batch, index):
                if self.global_step and "HOSTPREP_STATE_DIR" in os.environ and once("validation"):
                    from _hostprep_runtime.stopping import StopSignal
                    stop()
                    StopSignal.is_pending = lambda *_, **__: True  # as if it had waited long
                super().validation_step(batch, index)
        made = trainer(ModelCheckpoint(monitor="val_loss"), {limit})
        fit(made, Slow(schedule=by_plateau("val_loss")), None, held_out(shuffle=True))
        note(score=float(made.checkpoint_callback.best_model_score))
    """
    assert "leaving the validation unfinished" in job.stop(code).output
    assert steps_in(job.out) == [6]

    undisturbed = alone(code)
    assert (job.finish().weights, job.noted()) == (undisturbed.weights, undisturbed.noted())


ENDINGS = {
    "steps": "trainer(max_steps=8)",
    "early": "trainer(EarlyStopping('val_loss', min_delta=9, patience=2), max_epochs=9, at={13: kill})",
    "within an epoch": "trainer(EarlyStopping('val_loss', min_delta=9, patience=1), val_check_interval=2)",
    "time": "trainer(max_time={'microseconds': 200_000}, at={0: lambda: time.sleep(0.3)})",
}


@pytest.mark.parametrize("ending", ["early", slow("steps"), slow("within an epoch"), slow("time")])
def test_a_finished_run_takes_no_step_and_runs_the_rest(job, alone, ending):
    code = f"""
        class Exporting(Net):
            def on_train_end(self):
                note(step=self.global_step, epoch=self.current_epoch, random=torch.rand(()).item())
        fit(made := {ENDINGS[ending]}, Exporting(), None, held_out())
    """
    weights, noted = job.finish(code, retries=1).weights, job.noted()
    (job.work / "note.json").unlink()

    assert job.finish().trained() == []
    assert (job.weights, job.noted()) == (weights, noted)
    if ending != "time":
        assert noted == alone(code).noted()


@pytest.mark.full
def test_validation_has_the_deadline_of_a_start_and_a_step_that_of_a_step(job):
    code = """
        from _hostprep_runtime.reporter import this_rank
        class Watched(Net):
            def on_validation_batch_end(self, *_):
                if self.global_step:
                    note(activity=this_rank().channel.receive().activity)
        fit(trainer(at={8: signal.pause}), Watched(), None, held_out())
    """
    job.finish(code, retries=1, deadlines={"step": 5})

    assert job.noted() == {"activity": "start"}
    assert "[cause: hang]" in job.output
    assert resumed_steps(job) == [6]


@pytest.mark.full
def test_divergence_names_the_last_sound_checkpoint_and_keeps_it(job):
    code = """
        class Diverging(Net):
            def training_step(self, batch, index):
                return super().training_step(batch, index) * (float("nan") if self.global_step > 4 else 1)
        fit(trainer(every(2)), Diverging())
    """
    job.fail("diverged", code, diverged_after=6)

    assert "--from-step 4" in job.state.reason
    assert 4 in steps_in(job.out)


@pytest.mark.full
def test_what_a_module_gathers_and_draws_for_an_epoch_comes_back(job, alone):
    code = """
        class Gathering(Net):
            def __init__(self):
                super().__init__()
                self.outputs = []
            def on_train_epoch_start(self):
                self.scale = random.random()
            def training_step(self, batch, index):
                self.outputs.append({"loss": self.loss(batch) * self.scale})
                return self.outputs[-1]["loss"]
            def on_train_epoch_end(self):
                note(losses=[each["loss"].item() for each in self.outputs])
                self.outputs.clear()
        fit(trainer(at={8: stop}), Gathering())
    """
    job.stop(code)
    undisturbed = alone(code)
    assert (job.finish().weights, job.noted()) == (undisturbed.weights, undisturbed.noted())


@pytest.mark.full
def test_a_finished_run_with_averaged_weights_and_batch_norm_runs_its_rest_again(job):
    code = """
        net = Net()
        net.net.insert(1, torch.nn.BatchNorm1d(8))
        fit(trainer(pl.callbacks.StochasticWeightAveraging(0.01, 1), max_epochs=3), net)
    """
    assert job.finish(code).weights == job.finish().weights
