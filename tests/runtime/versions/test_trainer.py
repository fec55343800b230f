"""Where Trainer's own resume goes wrong in some release. The weights must be those of an undisturbed run."""

import subprocess

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.toy_job import rows_seen

pytestmark = [pytest.mark.training, pytest.mark.full]

NOISY = """
    class Noisy(Line):
        def forward(self, x, labels, **loss_kwargs):
            loss = super().forward(x + torch.rand(2) * random.random() * self.training, labels)["loss"]
            return {"loss": loss / (loss_kwargs.get("num_items_in_batch") or 1)}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from random.sample(rows_of(range(22)), 22)

    stop = lambda: signal.raise_signal(signal.SIGTERM)
    evaluated = {"more": {"eval_dataset": rows_of(range(40, 44))}}
    three_epochs = dict(model=Noisy(), max_steps=-1, num_train_epochs=3, gradient_accumulation_steps=4)
"""
# Batches of 2. Releases differ in what they do with those that do not fill a step.
CASES = {
    "even": "rows=range(24)",
    "three-over": "rows=range(30)",
    "three-over-odd-rows": "rows=range(29)",
    "one-over": "rows=range(26)",
    "by-epoch": "rows=range(29), save_strategy='epoch', eval_strategy='epoch', **evaluated",
    "evaluated": "rows=range(29), eval_strategy='steps', eval_steps=2, **evaluated",
    "stream": "rows=Stream(), max_steps=9",
}


def script(settings, at="{}"):
    return f"{NOISY}    train(at={at}, **three_epochs | dict({settings}))"


@pytest.mark.parametrize("case", CASES)
def test_a_stop_or_a_kill_after_each_step_changes_nothing(toy, calm, case):
    weights = calm.finish(script(CASES[case])).weights
    plain = {"HOSTPREP_OUTPUT_DIR": str(calm.root / "plain")}
    subprocess.run([*calm.python.split(), "train.py"], cwd=calm.work, env=plain, check=True)
    assert [values for _, values in calm._lines("weights.log")] == [weights["a"]] * 2

    at = "{1: stop, 2: stop, 3: stop, 4: stop, 5: kill, 6: stop, 8: kill}"
    toy.finish(script(CASES[case], at), retries=7)
    assert (toy.weights, toy.state.step) == (weights, calm.state.step), toy.output
    assert toy.output.count("resuming from") >= 6  # a stop waits for its epoch's end, and may meet the next
    assert (toy.finish().steps, toy.weights) == ([], weights)


def test_the_best_model_and_the_patience_of_early_stopping_last_through_a_kill_and_a_stop(toy, calm):
    code = """
        from transformers import EarlyStoppingCallback
        scores = {{2: 5, 3: 0, 4: 1, 6: 2, 8: 3, 10: 4}}
        score = lambda _: {{"score": scores.get(made.state.global_step, 0)}}
        class Predicting(Line):
            def forward(self, x, labels):
                return super().forward(x, labels) | {{"logits": x}}
        more = dict(eval_dataset=rows_of(range(4)), compute_metrics=score)
        more["callbacks"] = [EarlyStoppingCallback(3)]
        best = dict(load_best_model_at_end=True, metric_for_best_model="score", greater_is_better=False)
        stop = lambda: signal.raise_signal(signal.SIGTERM)
        made = trainer(model=Predicting(), max_steps=20, eval_strategy="steps", eval_steps=2, at={},
                       more=more, save_total_limit=1, **best)
        made.train()
        Path("weights.log").write_text(json.dumps(["a", made.model.weight.tolist()]))
    """
    calm.finish(code.format("{}"))
    toy.finish(code.format("{3: stop, 9: kill}"), retries=2)
    assert (toy.trained()[-1], steps_in(toy.out), toy.weights) == (10, [4, 10], calm.weights)
    assert (toy.finish().steps, toy.weights) == ([], calm.weights)


def test_another_batch_keeps_the_place_through_a_later_kill(toy):
    epochs = "train(max_steps=-1, num_train_epochs=2, "
    seen = rows_seen(toy.fail("killed", epochs + "batch=10, save_steps=1, at={2: kill})"), last=1)
    seen += rows_seen(toy.fail("killed", epochs + "batch=3, at={5: kill})", accept=True), last=4)
    seen += rows_seen(toy.finish())
    assert [sorted(seen[:30]), sorted(seen[30:])] == [list(range(30))] * 2
    assert toy.state.step == toy.state.max_steps == 18


def test_so_it_does_with_accumulation(toy, calm):
    epochs = "train(max_steps=-1, num_train_epochs=3, "
    seen = rows_seen(toy.fail("killed", epochs + "at={5: kill})"), last=4)
    larger = epochs + "tag='b', batch=3, gradient_accumulation_steps=3, at={9: kill})"
    seen += rows_seen(toy.fail("killed", larger, accept=True), last=8)
    seen += rows_seen(toy.finish())
    assert seen == rows_seen(calm.finish(epochs + ")"))[: len(seen)]
    assert (len(seen) > 60, toy.state.step) == (True, toy.state.max_steps)
