"""Accepted changes under a real launcher: other ranks, DeepSpeed, and a Loop."""

import json

import pytest

from tests.runtime.runs import slow
from tests.runtime.toy_job import rows_seen

pytestmark = pytest.mark.training

LOOP = """
    from accelerate import Accelerator
    from hostprep_loop import Loop
    accelerator, model = Accelerator(cpu=True), Line()
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(rows_of(range(30)), batch_size=2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with Loop(accelerator, steps={}, save_steps=1) as loop:
        for batch in loop.batches(loader):
            accelerator.backward(loss := model(**batch)["loss"])
            optimizer.step()
            note_step("a", loop.step + 1, 0)
            loop.advance(loss)
"""


@pytest.mark.parametrize(
    ("deepspeed", "before", "after"), [(None, 1, 2), slow(None, 2, 1), slow("zero2", 1, 2)]
)
def test_each_row_is_seen_once_in_the_epoch_in_which_the_ranks_change(toy, deepspeed, before, after):
    # DeepSpeed cannot load a group of parameters that is too small for each rank to get some.
    script = """
        (model := Line(width=64)).bias.requires_grad_(False)
        train(model=model, max_steps=-1, num_train_epochs=1, rows=range(31), save_steps=3, at={})
    """
    first = rows_seen(toy.start(script.format("{4: kill}"), **toy.on_ranks(before, deepspeed)), last=3)
    toy.finish(script.format("{}"), accept=True, **toy.on_ranks(after, deepspeed))
    assert f"global batch: {2 * before} -> {2 * after}" in toy.output
    assert sorted(first + rows_seen(toy)) == list(range(31))


@pytest.mark.full
@pytest.mark.parametrize(("before", "after", "steps"), [(1, 2, 9), (2, 1, 12)])
def test_so_it_is_in_a_loop(toy, before, after, steps):
    first = rows_seen(toy.finish(LOOP.format(3), **toy.on_ranks(before)))
    toy.finish(LOOP.format(steps), accept=True, **toy.on_ranks(after))
    assert sorted(first + rows_seen(toy)) == list(range(30))


@pytest.mark.full
@pytest.mark.parametrize(
    ("deepspeed", "has_own_schedule"), [("zero2", False), ("zero3", False), ("zero2", True)]
)
def test_a_new_rate_is_in_force_under_deepspeed(toy, deepspeed, has_own_schedule):
    launch = toy.on_ranks(2, deepspeed)
    if has_own_schedule:
        name = next(name for name, text in launch["files"].items() if "zero_optimization" in text)
        schedule = {
            "warmup_min_lr": 0,
            "warmup_max_lr": "auto",
            "warmup_num_steps": 20,
            "warmup_type": "linear",
        }
        launch["files"][name] = json.dumps(
            json.loads(launch["files"][name])
            | {
                "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
                "scheduler": {"type": "WarmupLR", "params": schedule},
            }
        )
    script = "train(learning_rate={}, save_only_model=True, warmup_steps={}, at={{5: kill}})"
    warmup = 20 if has_own_schedule else 0
    old = {step["step"]: step["rate"] for step in toy.start(script.format(0.01, warmup), **launch).steps}
    assert "0.01 -> 0.002" in toy.refuse("settings-changed", script.format(0.002, warmup), **launch)
    toy.finish(accept=True, retries=1, **launch)
    new = {step["step"]: step["rate"] for step in toy.steps}
    assert (min(new), new[5]) == (5, pytest.approx(old[5] / 5))
    assert new[9] == pytest.approx(0.002 * (7 / 20 if has_own_schedule else 2 / 10))


@pytest.mark.full
def test_another_pretrained_model_is_noticed_under_zero3(toy):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    launch = toy.on_ranks(2, "zero3")
    script = """
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
        args = TrainingArguments(OUT, max_steps={}, save_steps=2, use_cpu=True, report_to=[], deepspeed={!r})
        rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + n) for n in range(32)]
        trainer = Trainer(LlamaForCausalLM.from_pretrained({!r}), args, train_dataset=rows)
        assert all(hasattr(weight, "ds_id") for weight in trainer.model.parameters())
        trainer.add_callback(Steps("a", {{}}))
        trainer.train()
    """
    stage3 = next(json.loads(text) for text in launch["files"].values() if "zero_optimization" in text)
    for seed, name in enumerate(("base", "instruct")):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
        LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).save_pretrained(toy.root / name)
    base, instruct = str(toy.root / "base"), str(toy.root / "instruct")
    toy.finish(script.format(2, stage3, base), **launch)
    assert "pretrained weights" in toy.refuse(
        "settings-changed", script.format(4, stage3, instruct), **launch
    )
    assert set(toy.finish(script.format(4, stage3, base), **launch).trained()) == {3, 4}
