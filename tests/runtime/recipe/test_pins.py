"""A recipe's model and data stay at the commits of its first launch, on a hub whose `main` moves on."""

import json
import shutil

import pytest

from hostprep.protocol.manifest import read_manifest
from tests.models.toys import save_toy
from tests.runtime.recipe.hub import running_hub
from tests.runtime.recipe.runs import forget_records, run_job, sums, write_job, write_rows

pytestmark = [pytest.mark.training, pytest.mark.full]


class Tuning:
    """A LoRA job on the hub's model and data, which trains two steps further at each launch."""

    def __init__(self, folder, hub):
        self.folder, self.hub, self.out, self.steps = folder, hub, folder / "runs/job", 0
        self.first = self.publish(10, "v1")

    def publish(self, rows, *tags):
        model = save_toy(self.folder / "draft/model", "llama", initializer_range=rows / 500)
        write_rows(self.folder / "draft/data/train.jsonl", sums(rows))
        return self.hub.push("acme/toy", model, *tags), self.hub.push(
            "acme/sums", model.with_name("data"), *tags
        )

    def run(self, *flags, name="job", status=0, offline=False, recipe=(), **settings):
        self.steps += 2
        own = {"model": "acme/toy", "method": "lora", "data": "acme/sums", "steps": self.steps}
        env = self.hub.env | {
            "HF_HOME": str(self.folder / ".private/hf"),
            "HF_HUB_OFFLINE": str(int(offline)),
        }
        return run_job(
            write_job(self.folder, own | dict(recipe), name, **settings), *flags, status=status, env=env
        )

    def commits(self):
        recorded = read_manifest(self.out / f"checkpoint-{self.steps}").record["settings"]
        adapter = json.loads((self.out / "final/adapter_config.json").read_text())
        assert adapter["revision"] == recorded["recipe.revision"]
        return recorded["recipe.revision"], recorded["recipe.data.revision"]


@pytest.fixture
def tuning(tmp_path):
    with running_hub() as hub:
        yield Tuning(tmp_path, hub)


def test_a_run_keeps_its_commits_and_a_new_run_takes_the_newest(tuning):
    tuning.run(processes=2)
    newest = tuning.publish(20)

    said = tuning.run(processes=2)
    assert ("resuming from" in said, "from 10 rows" in said, tuning.commits()) == (True, True, tuning.first)

    assert "from 20 rows" in tuning.run("--from-step", "0")
    assert tuning.commits() == newest


def test_offline_the_pinned_commits_are_loaded_though_the_cache_has_newer_ones(tuning):
    tuning.run()
    tuning.publish(20)
    assert "from 20 rows" in tuning.run(name="other")

    assert "from 10 rows" in tuning.run(offline=True)
    assert tuning.commits() == tuning.first
    assert "from 20 rows" in tuning.run("--from-step", "0", offline=True)


def test_a_fresh_machine_finds_the_commits_in_the_copy(tuning, tmp_path, copy_folder):
    checkpoints = {"copy_to": str(copy_folder)}
    tuning.run(checkpoints=checkpoints)
    tuning.publish(20)
    for folder in ("runs", ".private"):
        shutil.rmtree(tmp_path / folder)

    assert "resuming from" in tuning.run(checkpoints=checkpoints)
    assert tuning.commits() == tuning.first


def test_another_revision_is_refused_unless_it_names_the_same_commit(tuning):
    tuning.run()
    newest = tuning.publish(20, "v2")

    def at(revision):
        return {"revision": revision, "data": {"path": "acme/sums", "revision": revision}}

    said = tuning.run(recipe=at("v2"), status=1)
    assert f"recipe.revision: {tuning.first[0]} -> {newest[0]}" in said
    assert f"recipe.data.revision: {tuning.first[1]} -> {newest[1]}" in said
    assert "resuming from" in tuning.run(recipe=at("v1"))


def test_checkpoints_without_a_record_are_pinned_to_the_commits_in_the_cache(tuning):
    tuning.run()
    forget_records(tuning.out)
    tuning.publish(20)

    assert "resuming from" in tuning.run()
    assert tuning.commits() == tuning.first
