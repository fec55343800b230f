"""Which data counts as the same."""

import hashlib
import json
import random
from dataclasses import asdict

import pytest

from hostprep.runtime.run.data_summary import likeness

pytestmark = pytest.mark.training


def summary(rows, held_out=None):
    from hostprep.runtime.run.data_reading import summarize

    return summarize(rows, held_out)


def documents(seed, count=600):
    chance = random.Random(seed)
    return [
        [int(chance.paretovariate(0.4)) % 5000 for _ in range(chance.randint(5, 60))] for _ in range(count)
    ]


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


def plain(items):
    return [{"input_ids": item} for item in items]


def packed(items):
    tokens = [token for item in items for token in item]
    return plain(tokens[at : at + 64] for at in range(0, len(tokens) - 63, 64))


def padded(items):
    widths = [max(map(len, items[at // 8 * 8 :][:8])) for at in range(len(items))]
    return [
        {"input_ids": (item + [0] * 60)[:width], "attention_mask": ([1] * len(item) + [0] * 60)[:width]}
        for item, width in zip(items, widths, strict=True)
    ]


@pytest.mark.parametrize(
    ("prepare", "expected"), [(plain, "shuffled"), (padded, "shuffled"), (packed, "repacked")]
)
def test_a_fresh_shuffle_passes_and_other_documents_do_not(prepare, expected):
    first = summary(prepare(documents(0)))
    assert likeness(first, summary(prepare(documents(0))), False) == "same"
    assert likeness(first, summary(prepare(shuffled(documents(0), 1))), False) == expected
    assert likeness(first, summary(prepare(documents(1))), False) == "other"


def test_a_fresh_split_passes_and_one_changed_token_does_not():
    one, other = (plain(shuffled(documents(0), seed)) for seed in (1, 2))
    first = summary(one[:540], one[540:])
    assert likeness(first, summary(other[:540], other[540:]), False) == "likely"
    assert likeness(first, summary(one[:540], one[550:]), False) == "same"
    one[333]["input_ids"][0] += 1
    assert likeness(first, summary(one[:540], one[540:]), True) == "other"


def test_flipped_labels_are_other_data():
    one, other = (
        [{"input_ids": row, "labels": (at + flip) % 2} for at, row in enumerate(documents(0))]
        for flip in (0, 1)
    )
    assert likeness(summary(one), summary(other), True) == "other"


def test_a_sample_that_is_drawn_afresh_passes_only_where_nobody_has_touched_the_job():
    one, other = (summary(plain(shuffled(documents(0), seed)[:300])) for seed in (1, 2))
    assert (likeness(one, other, True), likeness(one, other, False)) == ("likely", "other")


def test_reading_leaves_the_data_set_as_it_was_and_passes_over_random_augmentation(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(100)))

    class Noisy:
        def __init__(self, file):
            self.file, self.chance = file, random.Random()

        def __len__(self):
            return 100

        def __getitem__(self, index):
            self.file.seek(index)
            return {"labels": self.file.read(1)[0], "noise": self.chance.random()}

    with open(tmp_path / "rows", "rb", buffering=0) as file:
        data = Noisy(file)
        before = data.chance.getstate()
        assert likeness(summary(data), summary(Noisy(file)), False) == "same"
        assert (file.tell(), data.chance.getstate()) == (0, before)


def test_rows_that_cannot_be_read_leave_the_length():
    class Broken(list):
        def __getitem__(self, index):
            raise RuntimeError

    assert (summary(Broken([1, 2])).rows, summary(Broken([1, 2])).sample) == (2, None)


def test_swapped_columns_are_other_data():
    pairs = list(zip(documents(0), documents(1), strict=True))
    one, other = ([dict(zip(names, pair, strict=True)) for pair in pairs] for names in ("ab", "ba"))
    assert likeness(summary(one), summary(other), False) == "other"


def test_a_fresh_split_that_holds_few_rows_out_passes_in_a_relaunch():
    one, other = (summary(plain(shuffled(documents(0), seed)[:597])) for seed in (1, 2))
    assert likeness(one, other, True) == "likely"


def stored_rows(kind):
    import torch

    chance = random.Random(0)
    tokens = [[chance.randrange(-100, 5000) for _ in range(chance.randint(2, 90))] for _ in range(900)]
    if kind == "tokens":
        return [{"input_ids": torch.tensor(row), "labels": row[::-1]} for row in tokens]
    if kind == "padded":
        return [{"input_ids": [*row, 0], "attention_mask": [1] * len(row) + [0]} for row in tokens]
    return [
        (torch.tensor([row, row]).T / 8, f"é{at}", {"b": row[0], "a": [0.5]}, None)
        for at, row in enumerate(tokens)
    ]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("tokens", "303ddc26be1e7594"), ("padded", "def7ce687f0481c6"), ("mixed", "e9126b9595dc4ec3")],
)
def test_rows_give_the_summary_that_released_checkpoints_hold(kind, expected):
    stored = json.dumps(asdict(summary(stored_rows(kind))), sort_keys=True)
    assert hashlib.sha256(stored.encode()).hexdigest()[:16] == expected
