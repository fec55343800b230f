"""Changed settings, stages, and the calls of fit() that get no session."""

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.runs import resumed_steps, slow
from tests.runtime.toy_job import rows_seen

pytestmark = pytest.mark.training

CHANGES = {
    "fit(trainer(), Net(lr=0.1))": "lr: 0.01 -> 0.1",
    "fit(trainer(), Net(smoothing=0.1))": "model's smoothing: 0 -> 0.1",
    "fit(trainer(), Net(seed=1))": "seed that the script set: 0 -> 1",
    "fit(trainer(), Net(kind='SGD'))": "optimizer class: AdamW -> SGD",
    "fit(trainer(), Net(schedule=by_epoch))": "scheduler: none -> StepLR",
    "fit(trainer(), data=loader(Rows(14)))": "data: 12 rows",
    "fit(trainer(accumulate_grad_batches=2))": "global batch: 2 -> 4",
    "fit(trainer(gradient_clip_val=1))": "gradient_clip_val: none -> 1",
    "fit(trainer(max_epochs=1))": "length: 2 epochs -> 1 epochs",
}


@pytest.mark.full
def test_what_shapes_training_is_refused_and_the_rest_is_not(job):
    job.stop("fit(trainer(at={7: stop}))")
    for code, difference in CHANGES.items():
        assert difference in job.refuse("settings-changed", code)

    job.finish("fit(trainer(every(5), accumulate_grad_batches=2), Net(num_workers=4), loader(batch_size=1))")
    assert job.trained() == [9, 10, 11, 12]


@pytest.mark.parametrize("schedule", ["by_step", slow("by_epoch"), slow("None")])
def test_an_accepted_rate_is_in_force_from_the_next_step(job, alone, schedule):
    job.stop(f"fit(trainer(at={{7: stop}}), Net(0.01, {schedule}))")
    code = f"fit(trainer(), Net(0.002, {schedule}))"
    job.refuse("settings-changed", code)

    assert job.finish(accept=True).steps == alone(code).steps[8:]


@pytest.mark.full
def test_another_optimizer_and_schedule_begin_at_their_place(job, alone):
    job.stop("fit(trainer(at={7: stop}), Net(0.01, by_epoch))")
    code = "fit(trainer(), Net(0.01, by_step, 'SGD'))"

    assert job.finish(code, accept=True).steps == alone(code).steps[8:]
    assert "begins afresh" in job.output


@pytest.mark.full
def test_another_batch_goes_on_at_the_same_row(job, alone):
    job.stop("fit(trainer(at={2: stop}))")
    job.finish("fit(trainer(max_epochs=3), data=loader(batch_size=3))", accept=True)

    assert rows_seen(job, last=5) == rows_seen(alone("fit(trainer())"), last=6)[6:]
    assert job.trained() == list(range(4, 14))


@pytest.mark.full
def test_another_number_of_ranks_goes_on_with_a_warning(job):
    job.stop("fit(trainer(at={1: stop}, devices=2, strategy='ddp_fork'), data=loader(batch_size=1))")

    assert job.finish("fit(trainer())").trained() == list(range(3, 13))
    assert "may repeat some rows" in job.output


@pytest.mark.full
@pytest.mark.parametrize(
    ("short", "long"), [("max_steps=4", "max_steps=9"), ("max_epochs=1", "max_epochs=2")]
)
def test_a_longer_run_trains_on_as_if_it_had_never_ended(job, alone, short, long):
    steps = job.finish(f"fit(trainer({short}), Net(schedule=by_epoch))").steps
    code = f"fit(trainer({long}), Net(schedule=by_epoch))"
    undisturbed = alone(code)

    assert steps + job.finish(code).steps == undisturbed.steps
    assert job.weights == undisturbed.weights


@pytest.mark.full
def test_a_schedule_is_laid_over_the_new_length(job):
    job.finish("fit(trainer(), Net(schedule=by_step))")
    job.finish("fit(trainer(max_epochs=4), Net(schedule=by_step))")

    assert (job.steps[0]["step"], job.steps[0]["rate"]) == (13, 0.005)


@pytest.mark.full
def test_going_back_to_a_step_or_to_the_beginning(job):
    weights = job.finish("fit(trainer(every(4, save_last=True)), ckpt_path='last')").weights

    assert (job.finish(from_step=8).trained(), job.weights) == ([9, 10, 11, 12], weights)
    assert (job.finish(from_step=0).trained(), job.weights) == (list(range(1, 13)), weights)


STAGES = {
    "another trainer": "fit(trainer(every(2), tag='b', at={5: kill}), model, loader(Rows(8)))",
    "the same trainer": """
first.fit_loop.max_epochs, first.callbacks[0].tag, first.callbacks[0].at = 2, "b", {9: kill}
fit(first, model)
    """,
    "from the best file": """
best = first.checkpoint_callback.best_model_path
fit(trainer(every(2), tag="b", at={9: kill}), Net(), ckpt_path=best)
    """,
}


@pytest.mark.full
@pytest.mark.parametrize("second", STAGES)
def test_a_relaunch_passes_through_the_stage_that_had_ended(job, alone, second):
    code = f"model = fit(first := trainer(every(2), max_epochs=1))\n{STAGES[second]}"
    job.finish(code, retries=1)

    assert job.trained() == list(range(1, 7))
    assert len(resumed_steps(job)) == 2
    assert job.weights == alone(code).weights
    assert job.finish().steps == []


@pytest.mark.full
def test_the_rate_that_a_tuner_found_first_holds(job):
    code = """
        made, model = trainer(every(2), at={3: kill}), Net(seed=None)
        pl.tuner.Tuner(made).lr_find(model, loader(), num_training=5, update_attr=False)
        model.hparams.lr = random.Random().uniform(0.001, 0.002)  # as it may come out
        fit(made, model)
    """
    job.finish(code, retries=1)

    assert resumed_steps(job) == [2]
    assert len({step["rate"] for step in job.steps}) == 1
    assert job.finish().steps == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        slow("fast_dev_run=2", "demo finished"),
        slow(
            "pl.callbacks.LearningRateFinder(num_training_steps=5)", "cannot hook a fit() with a LearningRate"
        ),
    ],
)
def test_fits_without_a_session(job, settings, said):
    assert said in job.finish(f"fit(trainer({settings}))").output
    assert job.steps
    assert steps_in(job.out) == []


@pytest.mark.full
def test_the_hook_stands_down_for_resume_in_the_job_file(job):
    job.finish("fit(trainer(every(4)))", resume_checkpoints=str(job.out / "checkpoints/*.ckpt"))

    assert job.trained() == list(range(1, 13))
    assert "Lightning runs" not in job.output
