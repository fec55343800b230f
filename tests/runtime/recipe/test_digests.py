"""What the run's record says of a recipe's data, however that is stored."""

import gzip
import hashlib
import os
from dataclasses import replace

import pytest

from hostprep.protocol.recipe_settings import RAY_CLUSTER_VARIABLE, DataSettings
from tests.runtime.recipe.runs import sums, write_rows

pytestmark = pytest.mark.training

ROWS = sums(4)
EDITED = [*ROWS[:3], ROWS[2]]  # of the same size


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    import datasets

    from hostprep.runtime.recipe import digests

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 0)


def source_of(path):
    from hostprep.runtime.recipe.data import DataSource

    data = DataSettings([str(path)], None, "train", None, False, None, {}, None, False)
    return DataSource(data, data.path, data.split), data


def content(path):
    return source_of(path)[0].content


def prepared(path):
    from hostprep.runtime.recipe.chat import Chat
    from hostprep.runtime.recipe.data import training_and_evaluation

    return training_and_evaluation(*source_of(path), Chat(None, None), 0)[0]["completion"][:]


def rewrite(path, rows):
    """As `cp -p` would, once the file system's clock has moved."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write_rows(path, rows)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_file_counts_by_its_bytes_and_not_by_its_name_or_time(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    write_rows(tmp_path / "b.jsonl", ROWS)
    os.utime(tmp_path / "b.jsonl", (0, 0))
    assert content(tmp_path / "a.jsonl") == content(tmp_path / "b.jsonl")
    assert hashlib.sha256((tmp_path / "a.jsonl").read_bytes()).hexdigest()[:16] in content(
        tmp_path / "a.jsonl"
    )


def test_a_file_that_is_compressed_again_is_the_same(tmp_path):
    for when in (1, 2):
        (tmp_path / f"{when}.txt.gz").write_bytes(gzip.compress(b"Hello.\n", mtime=when))
    assert content(tmp_path / "1.txt.gz") == content(tmp_path / "2.txt.gz")


@pytest.mark.parametrize("named", ["data/train.jsonl", "data"], ids=["file", "folder"])
def test_an_edit_that_keeps_size_and_time_is_seen_and_trained_on(tmp_path, named):
    write_rows(tmp_path / "data/train.jsonl", ROWS)
    before, _ = content(tmp_path / named), prepared(tmp_path / named)
    rewrite(tmp_path / "data/train.jsonl", EDITED)
    assert content(tmp_path / named) != before
    assert prepared(tmp_path / named) == [row["response"] for row in EDITED]


def test_a_file_is_read_once_until_it_changes(tmp_path):
    from hostprep.runtime.recipe.digests import DataFile, digest_of

    write_rows(tmp_path / "a.jsonl", ROWS)
    file = DataFile.at(tmp_path / "a.jsonl")
    assert digest_of([file]) == digest_of([replace(file, open=lambda: pytest.fail("it was read again"))])


def test_a_pattern_that_gains_a_file_is_other_data(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    before = content(tmp_path / "*.jsonl")
    write_rows(tmp_path / "b.jsonl", ROWS)
    after = content(tmp_path / "*.jsonl")
    assert " in 2 files " in after
    assert after != before


@pytest.mark.parametrize("kind", ["saved", "plain"])
def test_of_a_folder_only_the_training_split_counts(tmp_path, kind):
    from datasets import Dataset, DatasetDict

    def folder(name, **splits):
        if kind == "saved":
            DatasetDict({split: Dataset.from_list(rows) for split, rows in splits.items()}).save_to_disk(
                tmp_path / name
            )
        else:
            for split, rows in splits.items():
                write_rows(tmp_path / name / f"{split}.jsonl", rows)
        return content(tmp_path / name)

    first = folder("a", train=ROWS, test=ROWS)
    assert folder("b", train=ROWS, test=EDITED) == first
    assert folder("c", train=EDITED, test=ROWS) != first


def test_a_url_that_ray_reads_counts_by_its_bytes_too(tmp_path, monkeypatch):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Hello.\n"))
    plain = content(tmp_path / "a.txt.gz")
    monkeypatch.setenv(RAY_CLUSTER_VARIABLE, "unused")
    os.utime(tmp_path / "a.txt.gz", (1, 1))
    assert content(f"file://{tmp_path}/*.txt.gz") == plain
