"""The saves that hostprep adds where the script makes too few."""

import textwrap

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.manifest import read_manifest

pytestmark = pytest.mark.training

DUE = """
from _hostprep_runtime.checkpoints.save_interval import SaveTimer
from _hostprep_runtime.reporter import this_rank
SaveTimer.is_due = lambda timer, **_: timer._every == "auto" and this_rank().heartbeat.step in {steps}
"""


def due_at(steps, code):
    return DUE.format(steps=steps) + textwrap.dedent(code)


def kinds(folder):
    """The script's checkpoints, and the extra ones."""
    is_extra = {step: read_manifest(folder / f"checkpoint-{step}").is_extra for step in steps_in(folder)}
    return tuple([step for step in is_extra if is_extra[step] == wanted] for wanted in (False, True))


def test_a_script_that_never_saves_resumes_from_them(toy, calm):
    toy.finish(due_at([2, 4, 6], "train(save_strategy='no', at={7: kill})"), adds_saves=True, retries=1)
    assert toy.trained() == [*range(1, 8), *range(7, 11)]
    assert toy.weights == calm.finish("train(save_strategy='no')", adds_saves=True).weights
    assert (kinds(toy.out), steps_in(calm.out)) == (([], [6, 10]), [])
    assert "WARNING" not in toy.output


@pytest.mark.parametrize(("limit", "scripts"), [(None, [5, 10, 14]), (2, [10, 14])])
def test_they_have_a_limit_of_their_own_here_and_in_the_copy(toy, copy_folder, limit, scripts):
    code = f"train(max_steps=14, save_steps=5, save_total_limit={limit})"
    toy.finish(due_at([2, 3, 5, 7, 11, 12, 13], code), adds_saves=True, copy_to=str(copy_folder))
    assert kinds(toy.out) == (scripts, [12, 13])
    copied, extra = kinds(copy_folder / "demo")
    assert (copied[-1], len(extra) <= 2) == (14, True)


def test_a_save_that_a_callback_asks_for_is_the_scripts(toy):
    code = """
        class Asks(TrainerCallback):
            def on_evaluate(self, args, state, control, **_):
                control.should_save |= state.global_step == 3
        more = {"eval_dataset": rows_of(range(4)), "callbacks": [Asks()]}
        train(save_steps=10, eval_strategy="steps", eval_steps=3, more=more)
    """
    assert kinds(toy.finish(due_at([3, 4, 5, 6], code), adds_saves=True).out) == ([3, 10], [5, 6])


def test_the_scripts_code_leaves_no_trace_through_one(toy, calm):
    code = """
        class Exports(TrainerCallback):
            def on_save(self, args, state, control, model, **_):
                model.bias.data += 1
        def save(*given, original=Trainer._save, **named):
            original(*given, **named)
            torch.rand(3)
        Trainer._save, model = save, Line()
        model.register_forward_hook(lambda *given: {'loss': given[2]['loss'] * torch.rand(())})
        train(model=model, save_steps=10, more={"callbacks": [Exports()]})
    """
    assert toy.finish(due_at([3], code), adds_saves=True).weights == calm.finish(due_at([3], code)).weights
    assert (steps_in(toy.out), steps_in(calm.out)) == ([3, 10], [10])


def test_a_callback_that_keeps_its_state_in_the_checkpoint_gets_to_write_it(toy):
    code = """
        class Counts(TrainerCallback):
            def on_train_begin(self, args, state, *_, **__):
                state.global_step and torch.load(f"{OUT}/checkpoint-{state.global_step}/count.pt")
            def on_save(self, args, state, *_, **__):
                torch.save(state.global_step, f"{OUT}/checkpoint-{state.global_step}/count.pt")
        train(save_steps=10, at={5: kill}, more={"callbacks": [Counts()]})
    """
    assert toy.finish(due_at([3], code), adds_saves=True, retries=1).trained()[5:] == list(range(4, 11))


def test_one_never_becomes_the_best_checkpoint(toy, calm):
    code = """
        def metrics(_, scores=iter([5, 4, 3, 1, 6, 7])):
            return {"score": -next(scores)}
        more = {"eval_dataset": rows_of(range(4)), "compute_metrics": metrics}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "label_names": ["labels"]}
        model = Line()
        model.register_forward_hook(lambda *given: given[2] | {"logits": torch.zeros(2)})
        train(model=model, max_steps=12, save_steps=6, eval_strategy="steps", eval_steps=2, more=more, **best)
    """
    assert toy.finish(due_at([8, 9], code), adds_saves=True).weights == calm.finish(due_at([], code)).weights
    assert 9 in kinds(toy.out)[1]


def test_a_script_that_prunes_by_itself_gets_none(toy):
    code = """
        def keep_two():
            for old in sorted(Path(OUT).glob("checkpoint-*"), key=lambda path: int(path.name[11:]))[:-2]:
                shutil.rmtree(old)
        class Rotates(TrainerCallback):
            def on_save(self, *_, **__):
                keep_two()
        train(save_steps=5, more={"callbacks": [Rotates()]})
    """
    assert kinds(toy.finish(due_at([7], code), adds_saves=True).out) == ([5, 10], [])
    assert "since Rotates deletes checkpoints by itself" in toy.output


@pytest.mark.parametrize(
    "obstacle",
    [
        "model.twin = model.weight; made = trainer(model=model, save_strategy='no', more=seen)",
        "torch.serialization._open_zipfile_writer = fails; made = trainer(model=wide, save_strategy='no')",
    ],
)
def test_a_job_that_cannot_be_saved_trains_on(toy, obstacle):
    code = f"""
        class Reads(TrainerCallback):
            def on_save(self, args, state, *_, **__):
                os.listdir(f"{{OUT}}/checkpoint-{{state.global_step}}")
        def fails(path, original=torch.serialization._open_zipfile_writer):
            return 1 / 0 if "optimizer" in path else original(path)
        model, wide, seen = Line(), Line(width=50_000), {{"callbacks": [Reads()]}}
        {obstacle}
        made.train()
    """
    toy.finish(due_at([2, 4], code), adds_saves=True)
    assert toy.output.count("hostprep's own save failed") == 1
    assert (toy.trained(), list(toy.out.glob("*checkpoint-*"))) == (list(range(1, 11)), [])


def test_an_attempt_that_dies_in_one_goes_on_without_them_at_no_cost(toy):
    code = """
        Trainer._save_rng_state = lambda *_: os.abort()
        train(save_strategy="no")
    """
    toy.finish(due_at([2], code), adds_saves=True, retries=0)
    assert (toy.trained(), toy.state.restarts) == ([1, 2, *range(1, 11)], 1)


def test_they_leave_the_disk_to_the_scripts_own(toy):
    code = """
        from _hostprep_runtime.checkpoints import disk_space, extra_saves
        def free_bytes(folder):
            return 10**9 if this_rank().heartbeat.step < 5 or not (folder / "checkpoint-2").exists() else 0
        disk_space.free_bytes = extra_saves.free_bytes = free_bytes
        train(save_steps=7)
    """
    toy.finish(due_at([2, 4, 6], code), adds_saves=True)
    assert kinds(toy.out) == ([7, 10], [4])
    assert ("adds no saves of its own while" in toy.output, "waiting:" in toy.output) == (True, False)


def test_a_slow_copy_does_not_pass_the_scripts_checkpoint_over_for_one(toy, copy_folder):
    code = """
        import time
        from _hostprep_runtime.checkpoints.copies import Copies
        def upload(copies, step, original=Copies.upload):
            while this_rank().heartbeat.step < 8:
                time.sleep(0.01)
            original(copies, step)
            Path(f"uploaded-{step}.log").touch()
        def await_copy():
            while not Path("uploaded-6.log").exists():
                time.sleep(0.01)
        Copies.upload = upload
        train(save_steps=5, at={3: lambda: None, 8: lambda: None, 9: await_copy})
    """
    toy.finish(due_at([2, 6], code), adds_saves=True, copy_to=str(copy_folder))
    assert kinds(copy_folder / "demo")[0] == [5, 10]
