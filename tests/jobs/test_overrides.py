"""`--name` and `--set`."""

import pytest

from hostprep.errors import InputError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.file.overrides import Overrides


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, name=None, is_here=False):
        (tmp_path / "job.yaml").write_text(f"name: base\ncommand: [train]\n{text}")
        return load_job(tmp_path / "job.yaml", Overrides(name, assignments, is_here)).settings

    return load


@pytest.mark.parametrize("value", ["3e-4", "0.10", "007", "no", "a=b: c #d", "", "it's $x {{ y }}", "-1"])
def test_a_value_stays_as_it_was_typed(load, value):
    assert load("env: {A: kept}", f"env.B={value}").env == {"A": "kept", "B": value}


def test_lists_their_items_numbers_and_null(load):
    job = load(
        "args: [--lr, '1']\nuser: me", "args.1=2", "nodes=3", "hosts=[a, b]", "user=null", "deadlines.step=5m"
    )
    assert (job.args, job.nodes, job.hosts, job.user, job.deadlines.step) == (
        ["--lr", "2"],
        3,
        ["a", "b"],
        None,
        300,
    )


@pytest.mark.parametrize(
    ("assignment", "said"),
    [
        ("env.LR", "--set env.LR: this is not KEY=VALUE"),
        ("nodes=many", "--set nodes: nodes"),
        ("nods=2", "--set nods: unknown key"),
        ("deadlins.step=2", "--set deadlins.step: unknown key"),
        ("command.5=x", "command is a list of 1"),
        ("name.first=x", "name has no keys"),
        ("args=[a", "--set args:1: this is not valid YAML"),
    ],
)
def test_a_mistake_names_the_flag(load, assignment, said):
    with pytest.raises(InputError, match=said):
        load("", assignment)


def test_a_mistake_in_the_file_still_names_its_line(load):
    with pytest.raises(InputError, match=r"job\.yaml:3"):
        load("nodes: many", "env.A=1")
    with pytest.raises(InputError, match="--name"):
        load("", name="a/b")


def test_each_trial_gets_its_own_output_folder(load):
    assert load("output_dir: /data/out", name="t1").output_dir == "/data/out/t1"
    assert load("output_dir: /data/out", "name=t1").output_dir == "/data/out/t1"
    assert load("output_dir: /data/out", name="base").output_dir == "/data/out"
    assert load("output_dir: /data/out", "output_dir=/data/mine", name="t1").output_dir == "/data/mine"
    # On a node, each has a working folder of its own.
    assert load("output_dir: out\nargs: [out]", name="t1").output_dir == "out"
    assert load("output_dir: out\nargs: [--dropout]", name="t1", is_here=True).output_dir == "out/t1"


def test_trials_of_a_file_without_a_name_are_kept_apart_too(tmp_path):
    (path := tmp_path / "job.yaml").write_text("command: [train]\noutput_dir: /data/out")
    assert load_job(path, Overrides("t1")).settings.output_dir == "/data/out/t1"


@pytest.mark.parametrize(
    ("text", "is_here"),
    [
        ("output_dir: /data/out/\nargs: [--output_dir=/data/out]", False),
        ("output_dir: out\nenv: {SAVE: ./out/model}", True),
        ("resume: {checkpoints: /data/ckpt.pt}", False),
        ("resume: {checkpoints: ckpt.pt}", True),
    ],
)
def test_trials_that_would_share_their_files_are_refused(load, text, is_here):
    assert load(text, is_here=is_here).name == "base"
    with pytest.raises(InputError, match="every trial would"):
        load(text, name="t1", is_here=is_here)
