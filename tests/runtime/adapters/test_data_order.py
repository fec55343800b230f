"""Loaders that draw each epoch's order at random, which a relaunch must draw again."""

import subprocess

import pytest

from tests.runtime.runs import slow
from tests.runtime.toy_job import rows_seen

pytestmark = pytest.mark.training

ORDERS = """
    import dataclasses, itertools, numpy
    from torch.utils.data import DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler
    from transformers import Trainer
    ROWS = [row | {"input_ids": [0] * (n * 7 % 11)} for n, row in enumerate(rows_of(range(30)))]

    class Drawn:
        def __init__(self, draw, source=None):
            self.draw, self.source, self.passes = draw, source, 0
        def __len__(self):
            return 30
        def __iter__(self):
            self.passes += 1
            return iter([int(n) for n in self.draw(self)])

    class Pairs(Drawn):
        def __len__(self):
            return 15
        def __iter__(self):
            return iter(torch.randperm(30).reshape(15, 2).tolist())

    class Stream(IterableDataset):
        def __len__(self):
            return 30
        def __iter__(self):
            yield from random.sample(rows_of(range(30)), 30)

    class Unsized(IterableDataset):
        def __init__(self):
            self.rows = rows_of(range(30))
        def __iter__(self):
            random.shuffle(self.rows)
            yield from self.rows

    def from_buckets(self):
        random.shuffle(self.source)
        for bucket in self.source:
            numpy.random.shuffle(bucket)
        return itertools.chain(*self.source)

    @dataclasses.dataclass(frozen=True)
    class OwnIterator:
        generator: object = itertools.cycle(range(30))
        def __len__(self):
            return 30
        def __iter__(self):
            return self
        def __next__(self):
            return next(self.generator)

    def sampled(sampler):
        Trainer._get_train_sampler = lambda *_: sampler
        return {}

    def batched(batches):
        loader = DataLoader(rows_of(range(30)), batch_sampler=batches)
        Trainer.get_train_dataloader = lambda self: self.accelerator.prepare(loader)
        return {}

    grouped = {"rows": ROWS, "train_sampling_strategy": "group_by_length"}
    seeded = torch.Generator().manual_seed(3)
"""
KINDS = {
    "grouped": "grouped",
    "workers": "grouped | {'dataloader_num_workers': 1, 'dataloader_persistent_workers': True}",
    "weighted": "sampled(WeightedRandomSampler([1.0] * 30, 30, False, seeded))",
    "python": "sampled(Drawn(lambda _: random.sample(range(30), 30)))",
    "numpy": "sampled(Drawn(lambda _: numpy.random.permutation(30)))",
    "own-numpy": "sampled(Drawn(lambda self: self.source.permutation(30), numpy.random.default_rng(1)))",
    "counter": "sampled(Drawn(lambda self: random.Random(self.passes).sample(range(30), 30)))",
    "nested": "sampled(Drawn(lambda self: self.source, RandomSampler(range(30), generator=seeded)))",
    "in-place": "sampled(Drawn(from_buckets, [list(range(10)), numpy.arange(10, 30)]))",
    "batches": "batched(Pairs(None))",
    "stream": "{'rows': Stream()}",
}
LOOP = """
    from accelerate import Accelerator
    from hostprep_loop import Loop
    random.seed(0)
    accelerator, model = Accelerator(cpu=True), Line()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(**dict(dataset=rows_of(range(30)), batch_size=2) | dict({}))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with Loop(accelerator, steps={}, save_steps=5) as loop:
        for batch in loop.batches(loader):
            accelerator.backward(loss := model(**batch)["loss"])
            optimizer.step()
            note_step("a", loop.step + 1, random.random())
            loop.advance(loss)
"""


def three_epochs(kind, at="{}", batch=2):
    settings = f"max_steps=-1, num_train_epochs=3, save_steps=5, batch={batch}, at={at}"
    return f"{ORDERS}    train({settings}, **{KINDS[kind]})"


def by_step(job):
    return {step["step"]: step["rows"] for step in job.steps}


@pytest.mark.parametrize("kind", KINDS)
def test_crashes_within_an_epoch_and_between_two_leave_the_order_alone(toy, kind):
    undisturbed = by_step(toy.finish(three_epochs(kind))), toy.weights
    toy.finish(three_epochs(kind, "{22: kill, 26: kill, 31: kill}"), from_step=0, retries=3)
    assert (by_step(toy), toy.weights, toy.state.restarts) == (*undisturbed, 3)
    assert "may repeat" not in toy.output


@pytest.mark.parametrize("kind", ["grouped", "batches"])
def test_the_order_is_the_one_that_the_script_has_without_hostprep(toy, kind):
    weights = toy.finish(three_epochs(kind)).weights["a"]
    plain = {"HOSTPREP_OUTPUT_DIR": str(toy.root / "plain")}
    subprocess.run([*toy.python.split(), "train.py"], cwd=toy.work, env=plain, check=True)
    assert [values for _, values in toy._lines("weights.log")] == [weights, weights]


@pytest.mark.parametrize("kind", ["grouped", "workers", "weighted"])
def test_each_row_is_seen_once_in_an_epoch_in_which_the_batch_changes_twice(toy, kind):
    seen = rows_seen(toy.start(three_epochs(kind, "{21: kill}")), last=20)
    seen += rows_seen(toy.start(three_epochs(kind, "{26: kill}", batch=3), accept=True), last=25)
    seen += rows_seen(toy.finish(three_epochs(kind, batch=1), accept=True))
    assert [sorted(seen[at : at + 30]) for at in range(0, len(seen), 30)] == [list(range(30))] * 3
    assert "may repeat" not in toy.output


@pytest.mark.parametrize(("before", "after"), [slow(1, 2), slow(2, 1)])
def test_so_it_is_when_the_ranks_change(toy, before, after):
    script = ORDERS + "    train(max_steps=-1, num_train_epochs=2, at=AT, **grouped)"
    second_epoch, last = {1: (16, 20), 2: (9, 10)}[before]
    toy.start(script.replace("AT", f"{{{last + 1}: kill}}"), **toy.on_ranks(before))
    seen = [row for step in toy.steps if second_epoch <= step["step"] <= last for row in step["rows"]]
    toy.finish(script.replace("AT", "{}"), accept=True, **toy.on_ranks(after))
    assert sorted(seen + rows_seen(toy)) == list(range(30))


def test_an_order_that_cannot_be_drawn_again_is_reported(toy):
    unseeded = "sampled(Drawn(lambda _: random.SystemRandom().sample(range(30), 30)))"
    toy.finish(f"{ORDERS}    train(at={{5: kill}}, **{unseeded})", retries=1)
    assert "may repeat some rows" in toy.output


@pytest.mark.parametrize(
    "order",
    [
        "shuffle=True, generator=seeded",
        "sampler=Drawn(lambda _: random.sample(range(30), 30))",
        "shuffle=True, num_workers=1, persistent_workers=True",
        "dataset=Unsized()",
    ],
)
def test_a_loop_goes_on_in_the_same_order_and_with_the_same_random_numbers(toy, order):
    undisturbed = toy.finish(ORDERS + LOOP.format(order, 50)).steps
    parts = list(toy.finish(ORDERS + LOOP.format(order, 20), from_step=0).steps)
    for steps in (30, 50):
        parts += toy.finish(ORDERS + LOOP.format(order, steps)).steps
    assert parts == undisturbed


def test_a_frozen_sampler_that_is_its_own_iterator_trains_and_resumes(toy):
    toy.finish(f"{ORDERS}    train(at={{5: kill}}, **sampled(OwnIterator()))", retries=1)
    assert list(by_step(toy).values()) == [[row, row + 1] for row in range(0, 20, 2)]


@pytest.mark.parametrize("batch", [2, 4])
def test_a_stream_without_a_length_resumes_at_the_very_end_of_a_pass(toy, batch):
    script = ORDERS + "    train(rows=Unsized(), max_steps=45, save_steps=5, "
    toy.start(script + "at={32: kill})")
    toy.finish(f"{script}batch={batch})", accept=True)
    assert (toy.trained(), sorted(rows_seen(toy)[:30])) == (list(range(31, 46)), list(range(30)))


def test_a_loop_over_a_stream_notices_another_batch_and_keeps_its_place(toy):
    seen = rows_seen(toy.finish(ORDERS + LOOP.format("dataset=Unsized()", 20)))[30:]
    wider = ORDERS + LOOP.format("dataset=Unsized(), batch_size=4", 25)
    assert "global batch: 2 -> 4" in toy.refuse("settings-changed", wider)
    assert sorted(seen + rows_seen(toy.finish(accept=True))) == list(range(30))
