"""What a run's record stops, what it lets pass, and what holds once a change is accepted."""

import pytest

from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.manifest import read_manifest

pytestmark = pytest.mark.training

KILLED = "train(at={5: kill})"
LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM
config = LlamaConfig(vocab_size=32, hidden_size=8, intermediate_size=8,
                     num_hidden_layers=1, num_attention_heads=1)
for name in ("one", "other"):
    if not os.path.exists(name):
        LlamaForCausalLM(config).save_pretrained(name)
rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(30)]
"""


def rows_seen(job, last=None):
    return [row for step in job.steps[:last] for row in step["rows"]]


def test_each_change_that_shapes_training_stops_the_job_and_is_named(toy):
    toy.fail("killed", KILLED)
    for settings, shown in {
        "learning_rate=0.5": "(learning_rate: 0.01 -> 0.5)",
        "seed=7": "seed: 42 -> 7",
        "model=Line(seed=3)": "seed that the script set: 0 -> 3",
        "batch=3": "global batch: 2 -> 3",
        "lr_scheduler_type='cosine', warmup_steps=2": "linear -> cosine; warmup_steps: 0 -> 2",
        "optim='sgd'": "optimizer: adamw -> sgd",
        "max_steps=8": "length: 10 steps -> 8 steps",
        "rows=rows_of([*range(29), 99])": "data: 30 rows (",
        "model=Line(width=3)": "model: 3 parameters",
    }.items():
        reason = toy.refuse("settings-changed", f"train({settings})")
        assert shown in reason
        assert "--accept-changes" in reason
        assert "--from-step 0" in reason
    assert "Not even" in toy.refuse("settings-changed", accept=True)


def test_logging_saving_code_and_the_split_of_the_batch_may_change(toy, calm):
    toy.fail("killed", KILLED)
    toy.finish("""
        class Renamed(Line): pass
        train(model=Renamed(), logging_steps=1, save_steps=3, batch=1, gradient_accumulation_steps=2)
    """)
    assert (toy.trained(), steps_in(toy.out)) == ([5, 6, 7, 8, 9, 10], [2, 4, 6, 9, 10])
    assert toy.weights["a"] == pytest.approx(calm.finish("train()").weights["a"], abs=1e-6)
    assert read_manifest(toy.out / "checkpoint-10").run_id == read_manifest(toy.out / "checkpoint-2").run_id
    assert toy.state.run_ids == [read_manifest(toy.out / "checkpoint-2").run_id]
    assert toy.state.run_ids != calm.state.run_ids


def test_an_unseeded_model_and_data_that_is_shuffled_and_tokenized_afresh_resume(toy):
    toy.fail(
        "killed",
        """
        import datasets
        table = datasets.Dataset.from_dict({"n": random.sample(range(30), 30)})
        rows = table.map(lambda row: {"x": [float(row["n"]), 1.0], "labels": 0.5, "id": os.urandom(4).hex()})
        train(model=Line(seed=None), rows=rows, at={5: kill})
        """,
    )
    assert toy.finish().trained() == [5, 6, 7, 8, 9, 10]
    assert "the same in another order" in toy.output


def test_other_pretrained_weights_stop_the_job_but_not_a_moved_model_or_its_own_checkpoint(toy):
    script = (
        LLAMA.replace("{", "{{").replace("}", "}}")
        + "train(model=LlamaForCausalLM.from_pretrained({}), rows=rows, at={{5: kill, 7: kill}})"
    )
    toy.fail("killed", script.format("'one'"))
    assert "pretrained weights: one (" in toy.refuse("settings-changed", script.format("'other'"))
    toy.fail("killed", script.format("OUT + '/checkpoint-4'"))
    (toy.work / "one").rename(toy.work / "moved")
    assert toy.finish(script.format("'moved'")).trained() == [7, 8, 9, 10]


@pytest.mark.parametrize("way", [{"accept": True}, {"from_step": 4}])
def test_a_new_rate_and_schedule_are_in_force_and_survive_a_crash_before_the_next_save(toy, way):
    toy.fail("killed", KILLED)
    script = "train(tag='b', learning_rate=0.004, lr_scheduler_type='polynomial', at={5: kill}, **more)"
    toy.finish("more = {'lr_scheduler_kwargs': {'power': 2, 'lr_end': 0}}\n" + script, retries=1, **way)
    assert toy.trained("b") == [5, 5, 6, 7, 8, 9, 10]
    assert [step["rate"] for step in toy.steps] == pytest.approx(
        [0.004 * (1 - (step - 1) / 10) ** 2 for step in toy.trained("b")]
    )


def test_an_optimizer_and_scheduler_of_the_scripts_own_are_compared_and_changed_too(toy):
    script = """
        model = Line()
        optimizer = torch.optim.{}(model.parameters(), lr={})
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, {})
        train(model=model, more={{"optimizers": (optimizer, schedule)}}, at={{5: kill, 7: kill}})
    """
    toy.fail("killed", script.format("Adam", 0.1, 0.5))
    assert "learning rate: 0.1 -> 0.2" in toy.refuse("settings-changed", script.format("Adam", 0.2, 0.5))
    assert "gamma 0.5" in toy.refuse("settings-changed", script.format("Adam", 0.1, 0.1))
    toy.fail("killed", script.format("Adam", 0.2, 0.1), accept=True)
    assert [step["rate"] for step in toy.steps] == pytest.approx([0.02, 0.02, 0.002])
    toy.finish(script.format("SGD", 0.3, 0.1), accept=True)
    assert [step["rate"] for step in toy.steps] == pytest.approx([0.003] * 3 + [0.0003])


@pytest.mark.parametrize(
    "batch",
    ["batch=3", "batch=3, gradient_accumulation_steps=3", "batch=1"],
    ids=["odd", "larger", "smaller"],
)
def test_another_batch_skips_and_repeats_no_row(toy, calm, batch):
    epochs = "max_steps=-1, num_train_epochs=2"
    before = rows_seen(toy.fail("killed", f"train({epochs}, at={{5: kill}})"), 4)
    after = rows_seen(
        toy.fail("killed", f"train(tag='b', {epochs}, {batch}, at={{7: kill}})", accept=True), 2
    )
    assert before + after + rows_seen(toy.finish()) == rows_seen(calm.finish(f"train({epochs})"))
    assert toy.state.step == toy.state.max_steps == steps_in(toy.out)[-1]


def test_a_stream_goes_on_at_its_row_with_another_batch(toy):
    stream = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(rows_of(range({}, 2000)))
        train(rows=Stream(), batch={}, at={{5: kill}})
    """
    toy.fail("killed", stream.format(0, 2))
    assert "data: a stream" in toy.refuse("settings-changed", stream.format(1000, 2))
    assert rows_seen(toy.finish(stream.format(0, 3), accept=True)) == list(range(8, 26))


def test_more_steps_train_on_under_the_longer_schedule_and_say_so(toy):
    toy.finish("train()").finish("train(max_steps=20)")
    assert [step["rate"] for step in toy.steps] == pytest.approx([0.01 * (1 - n / 20) for n in range(10, 20)])
    assert "the learning rate goes on from 0.005 in place of 0" in toy.output


def test_a_change_that_no_step_is_left_for_is_not_called_finished(toy):
    toy.finish("train()")
    assert "would have no effect" in toy.refuse("settings-changed", "train(learning_rate=0.5)", accept=True)


def test_a_new_run_sets_aside_all_that_the_old_one_left(toy, calm):
    script = "Path(OUT, 'result').write_text(repr(train(learning_rate={}).weight))"
    old = (toy.finish(script.format(0.01)).out / "result").read_text(), toy.state.run_ids
    toy.finish(script.format(0.5), from_step=0)
    assert toy.weights == calm.finish(script.format(0.5)).weights
    assert next((toy.out / SET_ASIDE).glob("run.*/result")).read_text() == old[0]
    assert len(list((toy.out / SET_ASIDE).glob("checkpoint-*"))) == 5
    assert toy.state.run_ids != old[1]


def test_another_jobs_checkpoints_are_taken_over_only_when_asked(toy):
    toy.fail("killed", KILLED)
    other = {"name": "other", "state_dir": str(toy.root / "other-state"), "keep": 1}
    assert "of job demo" in toy.refuse("another-run", **other)
    assert toy.finish(accept=True, **other).trained() == [5, 6, 7, 8, 9, 10]


def test_a_fresh_machine_resumes_its_own_copy_and_leaves_any_other_alone(toy, calm, copy_folder):
    toy.fields = calm.fields = {"copy_to": str(copy_folder), "keep": 1}
    toy.finish("train(max_steps=4)").lose_the_machine()
    toy.refuse("settings-changed", "train(rows=range(100, 130))")
    assert not steps_in(toy.out)
    assert toy.finish("train(max_steps=6)").trained() == [5, 6]

    calm.finish("train(max_steps=8)", from_step=0)
    assert str(copy_folder) in toy.refuse("another-run", "train()")


def test_a_loop_is_held_to_its_record_and_takes_a_new_rate_and_batch(toy, calm):
    script = """
        from accelerate import Accelerator
        from hostprep_loop import Loop
        accelerator, model = Accelerator(cpu=True), Line()
        optimizer = torch.optim.Adam(model.parameters(), lr={})
        loader = torch.utils.data.DataLoader(rows_of(range({})), batch_size={}, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        with Loop(accelerator, steps={}, save_steps=2) as loop:
            for batch in loop.batches(loader):
                accelerator.backward(loss := model(**batch)["loss"])
                optimizer.step(), optimizer.zero_grad()
                note_step("a", loop.step + 1, optimizer.param_groups[0]["lr"])
                loop.advance(loss)
    """
    before = rows_seen(toy.finish(script.format(0.1, 30, 2, 4)))
    assert "learning rate: 0.1 -> 0.2" in toy.refuse("settings-changed", script.format(0.2, 30, 2, 9))
    assert "30 rows" in toy.refuse("settings-changed", script.format(0.1, 31, 2, 9))
    toy.finish(script.format(0.2, 30, 3, 22), accept=True)
    assert {step["rate"] for step in toy.steps} == {0.2}
    assert before + rows_seen(toy) == rows_seen(calm.finish(script.format(0.1, 30, 2, 30)))


def test_a_models_configuration_counts_and_its_precision_does_not(toy):
    script = (
        LLAMA.replace("{", "{{").replace("}", "}}")
        + "import copy\nmodel = copy.deepcopy(LlamaForCausalLM.from_pretrained({}))\n"
        + "model.requires_grad_(False).lm_head.requires_grad_(True).float()\nmodel.model.norm.float()\n"
        + "model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())\n"
        + "train(model=model, rows=rows, at={{5: kill}})"
    )
    toy.fail("killed", script.format("'one', dtype=torch.float16"))
    assert "hidden_act: silu -> relu" in toy.refuse(
        "settings-changed", script.format("'one', hidden_act='relu'")
    )
    assert "pretrained weights" in toy.refuse("settings-changed", script.format("'other'"))
    assert toy.finish(script.format("'one', dtype=torch.bfloat16")).trained()[0] == 5


def test_each_parameter_group_keeps_its_own_rate(toy):
    script = """
        model = Line()
        groups = [{{"params": [weight], "lr": rate}} for weight, rate in zip(model.parameters(), {})]
        train(model=model, more={{"optimizers": (torch.optim.Adam(groups), None)}}, at={{5: kill}})
    """
    toy.fail("killed", script.format([0.1, 0.2]))
    assert "0.1 and 0.2 -> 0.2 and 0.1" in toy.refuse("settings-changed", script.format([0.2, 0.1]))
    assert toy.finish(script.format([0.3]), accept=True).steps[0]["rate"] == pytest.approx(0.3 * 0.6)
