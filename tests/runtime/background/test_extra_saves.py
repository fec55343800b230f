"""The saves that hostprep adds where the script makes too few."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from hostprep.protocol.checkpoint_folder import STAGES, steps_in
from hostprep.protocol.manifest import read_manifest
from tests.runtime.toy_nodes import ToyNodes

pytestmark = pytest.mark.training

DUE = """
from _hostprep_runtime.checkpoints.save_interval import SaveTimer
from _hostprep_runtime.reporter import this_rank
SaveTimer.is_due = lambda timer, **_: timer._every == "auto" and this_rank().heartbeat.step in {steps}
def show_steps():
    print("it sees", sorted(int(path.name[11:]) for path in Path(OUT).glob("checkpoint-*")), flush=True)
"""


def due_at(steps, code):
    return DUE.format(steps=steps) + textwrap.dedent(code)


def shown(job):
    return list(map(json.loads, re.findall(r"it sees (.*)", job.output)))


def kinds(folder):
    """The script's checkpoints, and the extra ones."""
    is_extra = {step: read_manifest(folder / f"checkpoint-{step}").is_extra for step in steps_in(folder)}
    return tuple([step for step in is_extra if is_extra[step] == wanted] for wanted in (False, True))


def test_a_script_that_never_saves_resumes_from_them(toy, calm):
    toy.finish(due_at([2, 4, 6], "train(save_strategy='no', at={7: kill})"), adds_saves=True, retries=1)
    assert toy.trained() == [*range(1, 8), *range(7, 11)]
    assert toy.weights == calm.finish("train(save_strategy='no')", adds_saves=True).weights
    assert (kinds(toy.out), steps_in(calm.out)) == (([], [10]), [])
    assert "WARNING" not in toy.output


@pytest.mark.parametrize(("limit", "scripts"), [(None, [5, 10, 15]), (2, [10, 15])])
def test_they_have_a_limit_of_their_own_here_and_in_the_copy(toy, copy_folder, limit, scripts):
    code = f"train(max_steps=15, save_steps=5, save_total_limit={limit}, at={{15: fail}})"
    toy.start(due_at([2, 3, 5, 7, 11, 12, 13], code), adds_saves=True, copy_to=str(copy_folder))
    assert kinds(toy.out) == ([5, 10], [12, 13])
    toy.finish(due_at([2, 3, 5, 7, 11, 12, 13], code), adds_saves=True, copy_to=str(copy_folder))
    assert (kinds(toy.out), (toy.out / STAGES).exists()) == ((scripts, []), False)
    copied, extra = kinds(copy_folder / "demo")
    assert (copied[-1], len(extra) <= 2) == (15, True)


def test_a_save_that_a_callback_asks_for_is_the_scripts(toy):
    code = """
        class Asks(TrainerCallback):
            def on_evaluate(self, args, state, control, **_):
                control.should_save |= state.global_step == 3
        more = {"eval_dataset": rows_of(range(4)), "callbacks": [Asks()]}
        train(save_steps=10, eval_strategy="steps", eval_steps=3, more=more)
    """
    assert kinds(toy.finish(due_at([3, 4, 5, 6], code), adds_saves=True).out) == ([3, 10], [])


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
        train(model=model, save_steps=10, more={"callbacks": [Exports()]}, at={9: show_steps})
    """
    assert toy.finish(due_at([3], code), adds_saves=True).weights == calm.finish(due_at([3], code)).weights
    assert (shown(toy), shown(calm)) == ([[3]], [[]])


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


BEST_AT_8 = """
        def metrics(_):
            return {"score": -[5, 4, 3, 1, 6, 7][this_rank().heartbeat.step // 2 - 1]}
        more = {"eval_dataset": rows_of(range(4)), "compute_metrics": metrics}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "label_names": ["labels"]}
        model = Line()
        model.register_forward_hook(lambda *given: given[2] | {"logits": torch.zeros(2)})
        best |= {"eval_strategy": "steps", "eval_steps": 2, "at": {11: show_steps} | AT}
        train(model=model, max_steps=12, save_steps=6, more=more, **best)
"""


def test_one_never_becomes_the_best_checkpoint(toy, calm):
    code = BEST_AT_8.replace("AT", "{}")
    assert toy.finish(due_at([8, 9], code), adds_saves=True).weights == calm.finish(due_at([], code)).weights
    assert 9 in shown(toy)[0]


def test_nor_does_the_save_for_a_stop(toy, calm):
    code = due_at([], BEST_AT_8.replace("AT", "{8: lambda: os.kill(os.getpid(), signal.SIGTERM)}"))
    assert toy.finish(code).weights == calm.finish(due_at([], BEST_AT_8.replace("AT", "{}"))).weights
    assert steps_in(toy.out) == [6, 8, 12]


@pytest.mark.parametrize(("call", "strategy"), [("keep_two()", "steps"), ("Files.keep_two()", "no")])
def test_a_script_that_prunes_by_itself_gets_none(toy, call, strategy):
    code = f"""
        def keep_two():
            for old in sorted(Path(OUT).glob("checkpoint-*"), key=lambda path: int(path.name[11:]))[:-2]:
                shutil.rmtree(old)
        class Files:
            keep_two = staticmethod(keep_two)
        class Rotates(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_save = state.global_step % 5 == 0
                {call}
        {"del keep_two" if "." in call else ""}
        train(save_strategy={strategy!r}, save_steps=5, more={{"callbacks": [Rotates()]}})
    """
    assert kinds(toy.finish(due_at([7, 8], code), adds_saves=True).out) == ([5, 10], [])
    assert "since Rotates deletes checkpoints by itself" in toy.output


@pytest.mark.parametrize(("steps", "last"), [("save_steps=5", 10), ("save_strategy='no'", 5)])
def test_the_script_sees_only_its_own_at_its_saves_and_after_training(toy, steps, last):
    code = f"""
        class Looks(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_save |= state.global_step == 5
            def on_save(self, *_, **__):
                show_steps()
            on_train_end = on_save
        train({steps}, more={{"callbacks": [Looks()]}})
        show_steps()
        once("ended") and kill()
    """
    toy.finish(due_at([2, 3, 7, 8], code), adds_saves=True, retries=1)
    own = sorted({5, last})
    assert shown(toy) == [[5], *[own] * (3 + len(own))]
    assert (toy.trained(), kinds(toy.out)) == (list(range(1, 11)), (own, []))
    assert Path(toy.state.checkpoint).name == f"checkpoint-{last}"


def test_a_kill_in_the_scripts_save_resumes_from_a_hidden_one(toy):
    code = """
        class Dies(TrainerCallback):
            def on_save(self, *_, **__):
                once("saved") and kill()
        train(save_steps=5, more={"callbacks": [Dies()]})
    """
    toy.finish(due_at([3], code), adds_saves=True, retries=1)
    assert toy.trained() == [*range(1, 6), *range(4, 11)]


def test_the_next_trainer_in_the_folder_does_not_take_one_for_the_scripts(toy, calm):
    code = """
        from transformers.trainer_utils import get_last_checkpoint
        for steps in (4, 10):
            trainer(save_strategy="no", max_steps=steps).train(get_last_checkpoint(OUT))
    """
    assert toy.finish(due_at([2], code), adds_saves=True).trained() == [*range(1, 5), *range(1, 11)]


def test_an_average_that_is_saved_with_save_pretrained_is_in_them(toy):
    code = """
        class Average:
            def save_pretrained(self, folder):
                os.mkdir(folder)
        class Averages(TrainerCallback):
            def on_step_end(self, args, state, *_, **__):
                assert state.global_step != 4 or os.path.isdir(f"{OUT}/checkpoint-3/average")
            def on_save(self, args, state, *_, **__):
                Average().save_pretrained(f"{OUT}/checkpoint-{state.global_step}/average")
        train(save_steps=10, more={"callbacks": [Averages()]})
    """
    assert toy.finish(due_at([3], code), adds_saves=True).trained() == list(range(1, 11))


def test_a_script_with_an_unsaved_average_begins_again_as_it_would_without_them(toy, calm):
    code = """
        class Averages(TrainerCallback):
            def on_train_begin(self, *_, model, **__):
                self.sums = {"weight": torch.zeros_like(model.weight)}
            def on_step_end(self, *_, model, **__):
                self.sums["weight"] += model.weight.detach()
            def on_train_end(self, *_, model, **__):
                model.weight.data = self.sums["weight"] / 10
        train(save_strategy="no", at={7: kill}, more={"callbacks": [Averages()]})
    """
    toy.finish(due_at([3], code), adds_saves=True, retries=1)
    assert toy.weights == calm.finish(due_at([], code.replace("7: kill", ""))).weights
    assert "since Averages holds a copy of the weights" in toy.output


def test_one_in_which_the_script_changes_the_weights_is_undone(toy, calm):
    code = """
        def save_model(made, *given, original=Trainer.save_model, **named):
            original(made, *given, **named)
            made.model.half().float()
        Trainer.save_model = save_model
        train(save_steps=5)
    """
    toy.finish(due_at([7], code), adds_saves=True, retries=0)
    assert toy.weights == calm.finish(due_at([], code)).weights
    assert toy.trained() == [*range(1, 8), *range(6, 11)]
    assert sorted(path.name for path in toy.out.glob("[!.]*-*")) == ["checkpoint-10", "checkpoint-5"]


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
        train(save_steps=7, at={6: show_steps})
    """
    toy.finish(due_at([2, 4, 6], code), adds_saves=True)
    assert (shown(toy), kinds(toy.out)) == ([[2, 4]], ([7, 10], []))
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


def test_one_that_is_hidden_during_its_copy_leaves_no_part_and_no_warning(toy, copy_folder):
    code = """
        import time
        from _hostprep_runtime.checkpoints import remotes
        def copy(source, files, target, original=remotes._copy):
            original(source, files, target)
            if source.name == "checkpoint-2":
                Path("begun.log").touch()
                while source.exists():
                    time.sleep(0.01)
        def await_copy():
            while not Path("begun.log").exists():
                time.sleep(0.01)
        remotes._copy = copy
        train(save_steps=5, at={4: await_copy, 9: lambda: None})
    """
    toy.finish(due_at([2], code), adds_saves=True, copy_to=str(copy_folder))
    copied = steps_in(copy_folder / "demo")
    assert (2 in copied, copied[-1], "failed" in toy.output) == (False, 10, False)


@pytest.mark.full
def test_nodes_that_share_no_folder_hide_theirs_and_resume_from_them(tmp_path, supervisors, toy):
    code = """
        class Dies(TrainerCallback):
            def on_save(self, *_, **__):
                show_steps()
                once("saved") and kill()
        train(save_steps=5, more={"callbacks": [Dies()]})
    """
    nodes = ToyNodes(tmp_path, supervisors, toy.python.split()[-1])
    nodes.run("ab", due_at([3, 7], code), adds_saves=True, retries=1)
    assert [step for _, step in nodes.steps] == [*range(1, 6), *range(4, 11)]
    assert {step for steps in shown(nodes) for step in steps} == {5, 10}
    assert [kinds(nodes[name].out) for name in "ab"] == [([5, 10], [])] * 2


@pytest.mark.full
@pytest.mark.parametrize("deepspeed", [None, "zero2", "zero3"])
def test_two_ranks_resume_from_one_that_follows_an_evaluation(toy, calm, deepspeed):
    code = """
        model, more = Line(width=64), {"eval_dataset": rows_of(range(4))}
        model.bias = None  # some releases of ZeRO-2 cannot split a group with one value
        train(model=model, save_steps=10, eval_strategy="steps", eval_steps=3, more=more, at={5: kill})
    """
    toy.finish(due_at([3], code), adds_saves=True, retries=1, **toy.on_ranks(2, deepspeed))
    calm.finish(due_at([], code.replace("5: kill", "")), **calm.on_ranks(2, deepspeed))
    assert ("/checkpoint-3\n" in toy.output, toy.state.restarts, toy.weights) == (True, 1, calm.weights)
