"""When a run counts as finished, and what a relaunch must leave as it is."""

import json

import pytest

from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.manifest import read_manifest

pytestmark = pytest.mark.training

POISON = "model = Line()\npoison = lambda: model.weight.data.fill_(torch.nan)\n"


def test_a_swallowed_exception_is_a_failure_and_the_retry_trains_to_the_end(toy):
    script = "try: train(at={5: fail})\nexcept Exception: import traceback; traceback.print_exc()"
    toy.finish(script, retries=1)
    assert toy.trained() == [1, 2, 3, 4, 5, *range(5, 11)]
    assert "illegal memory access" in toy.state.history[0]["reason"]


def test_a_script_that_tries_again_by_itself_resumes_and_has_finished(toy):
    toy.finish("try: train(at={5: fail})\nexcept Exception: train()")
    assert toy.trained() == [1, 2, 3, 4, 5, *range(5, 11)]


def test_a_relaunch_that_leaves_without_training_has_not_finished(toy):
    toy.fail("refused", "if not os.listdir(OUT): train(at={5: kill})", retries=1)
    assert "did not go on with the training" in toy.state.reason


def test_a_handler_that_ends_training_on_sigterm_does_not_finish_it(toy):
    toy.finish("""
        def leave():
            signal.signal(signal.SIGTERM, lambda *_: setattr(made.control, "should_training_stop", True))
            signal.raise_signal(signal.SIGTERM)
        (made := trainer(at={5: leave})).train()
    """)
    assert (toy.trained(), toy.state.history[0]["cause"]) == ([*range(1, 11)], "signalled")


@pytest.mark.parametrize("step", [5, 10])
def test_an_end_that_is_not_finite_fails_in_every_launch_and_prunes_nothing_good(toy, step):
    toy.fail("diverged", POISON + f"train(model=model, save_total_limit=1, at={{{step}: poison}})")
    toy.fail("diverged")
    good = (step - 1) // 2 * 2
    assert [
        each for each in steps_in(toy.out) if read_manifest(toy.out / f"checkpoint-{each}").is_finite
    ] == [good]
    assert f"--from-step {good}." in toy.state.reason
    assert toy.finish(from_step=good).trained()[0] == good + 1


def test_a_finished_runs_results_stay_until_it_trains_on(toy):
    script = "train(max_steps={}); Path(OUT, 'samples').write_text(str(random.SystemRandom().random()))"
    first = (toy.finish(script.format(10)).out / "samples").read_text()
    assert (toy.finish().steps, (toy.out / "samples").read_text()) == ([], first)
    assert (toy.finish(script.format(12)).out / "samples").read_text() != first
    assert next((toy.out / SET_ASIDE).glob("finished.*/samples")).read_text() == first


def test_a_finished_run_without_checkpoints_is_not_trained_again_over_its_result(toy):
    toy.finish("torch.save(train(save_strategy='no').weight, OUT + '/model.pt')")
    assert "model.pt" in toy.refuse("has-finished")


def test_a_run_that_stopped_early_stays_stopped(toy):
    toy.finish(
        "(made := trainer(at={4: lambda: setattr(made.control, 'should_training_stop', True)})).train()"
    )
    assert toy.finish().steps == []
    assert toy.finish(accept=True).trained() == [*range(5, 11)]


@pytest.mark.parametrize("folder", ["OUT", "OUT + '/inner'", "'out'"])
def test_checkpoints_survive_a_script_that_empties_its_folder_as_it_starts(toy, calm, folder):
    script = """
        for each in (OUT, "out"): shutil.rmtree(each, ignore_errors=True)
        if os.path.exists("a-5-0.log") and once("early"): kill()
        train({}, at={{5: kill}})
    """
    toy.finish(script.format(folder), retries=2)
    assert (toy.trained(), toy.state.restarts) == ([1, 2, 3, 4, 5, *range(5, 11)], 2)
    assert toy.weights == calm.finish("train()").weights
    assert not list(toy.root.rglob(".hostprep-links-*"))


def test_save_only_model_costs_a_resume_nothing(toy, calm):
    toy.finish("train(save_only_model=True, at={5: kill})", retries=1)
    assert toy.weights == calm.finish("train()").weights


def test_notes_in_a_checkpoint_may_change_or_go_and_its_state_may_not(toy, copy_folder):
    script = """
        class Notes(TrainerCallback):
            def on_save(self, args, state, control, **_):
                for name in ("notes.txt", "scores.json", "DONE"):
                    Path(OUT, f"checkpoint-{state.global_step}", name).write_text("1")
        train(more={"callbacks": [Notes()]}, at={5: kill, 7: kill})
    """
    toy.fail("killed", script)
    (toy.out / "checkpoint-4/notes.txt").write_text("score 0.9")
    (toy.out / "checkpoint-4/scores.json").unlink()
    assert toy.fail("killed").trained() == [5, 6, 7]
    (toy.out / "checkpoint-6/trainer_state.json").write_text(json.dumps({"global_step": 6}))
    assert toy.finish(copy_to=str(copy_folder)).trained()[0] == 5


def test_a_trainer_is_relaunched_before_its_first_checkpoint_whatever_it_has_prepared(toy):
    script = "Path(OUT, 'tokens.arrow').write_text('1')\nif once('early'): kill()\ntrain(at={1: kill})"
    assert toy.finish(script, retries=2).state.resume == "hostprep"


LOOP = """
from accelerate import Accelerator
from hostprep_loop import Loop
from tqdm import tqdm
accelerator = Accelerator(cpu=True)
model, loader = accelerator.prepare(Line(), torch.utils.data.DataLoader(rows_of(range(30))))
with Loop(accelerator, steps=10, save_steps=2) as loop:
    try:
        for batch in {}:
            {}
            note_step("a", loop.step + 1, 0)
            loop.advance(0.1)
    except RuntimeError:
        pass
if once("after"): kill()
"""


@pytest.mark.parametrize("batches", ["loop.batches(loader)", "tqdm(loop.batches(loader))"])
def test_a_loop_has_ended_after_a_break_and_not_after_an_error_that_is_caught(toy, calm, batches):
    stop = "if loop.step == 5 and once('stop'): "
    assert toy.finish(LOOP.format(batches, stop + "break"), retries=1).trained() == [1, 2, 3, 4, 5]
    assert calm.finish(LOOP.format(batches, stop + "fail()"), retries=1).trained() == [
        1,
        2,
        3,
        4,
        5,
        *range(5, 11),
    ]


def test_a_checkpoint_that_was_being_copied_at_the_last_pruning_is_pruned_too(toy, copy_folder):
    script = """
        import time
        copy, is_copying = shutil.copyfile, Path("copying.log")
        def copy_slowly(source, target):
            is_copying.touch()
            while Path(OUT, "checkpoint-8").exists() or not Path(OUT, "checkpoint-10").exists():
                time.sleep(0.01)
            return copy(source, target)
        def wait_for_the_copy():
            while not is_copying.exists():
                time.sleep(0.01)
        shutil.copyfile = copy_slowly
        train(save_total_limit=1, at={3: wait_for_the_copy})
    """
    toy.finish(script, copy_to=str(copy_folder))
    assert steps_in(toy.out) == [10]


@pytest.mark.full
def test_a_restore_that_outlasts_the_deadline_is_no_hang_while_it_gets_on(toy, copy_folder):
    toy.finish("train()", copy_to=str(copy_folder)).lose_the_machine()
    script = """
        import time
        copy = shutil.copyfile
        def copy_slowly(source, target):
            time.sleep(2 * (".restoring" in str(target)))
            copy(source, target)
        shutil.copyfile = copy_slowly
        train(max_steps=12)
    """
    assert toy.finish(script, copy_to=str(copy_folder), deadlines={"start": 8}).trained() == [11, 12]
