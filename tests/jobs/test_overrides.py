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
    assert load("output_dir: /data/out/", name="t1").output_dir == "/data/out.trials/t1"
    assert load("output_dir: /data/out", "name=t1").output_dir == "/data/out.trials/t1"
    assert load("output_dir: /data/out", name="base").output_dir == "/data/out"
    assert load("output_dir: /data/out", "output_dir=/data/mine", name="t1").output_dir == "/data/mine"
    # On a node, each has a working folder of its own.
    assert load("output_dir: out\nargs: [out]", name="t1").output_dir == "out"
    assert load("output_dir: out\nargs: [--dropout]", name="t1", is_here=True).output_dir == "out.trials/t1"
    assert load("output_dir: .", name="t1", is_here=True).output_dir == "./output.trials/t1"


def test_trials_of_a_file_without_a_name_are_kept_apart_too(tmp_path):
    (path := tmp_path / "job.yaml").write_text("command: [train]\noutput_dir: /data/out")
    assert load_job(path, Overrides("t1")).settings.output_dir == "/data/out.trials/t1"


@pytest.mark.parametrize(
    ("text", "is_here"),
    [
        ("output_dir: /data/out/\nargs: [--to=/data/out]", False),
        ("output_dir: /data/my out\nargs: [/data/my out/model]", False),
        ("output_dir: out\nenv: {SAVE: ./out/model}", True),
        ("resume: {checkpoints: /data/ckpt.pt}", False),
        ("resume: {checkpoints: ckpt.pt}", True),
        ("args: [--output_dir, /data/mine]", False),
        ("args: [--output_dir, /data/my runs]", False),
        ("args: [trainer.default_root_dir=/data/mine]", False),
        ("args: [-c, 'python train.py --save /data/mine --lr $LR']", False),
        ("args: [--save-dir, mine]", True),
        ("env: {CKPT_DIR: /data/mine}", False),
        ("outputs: [model.pt]", True),
        ("outputs: [/data/results/*.json]", False),
    ],
)
@pytest.mark.parametrize("assignments", [(), ("output_dir=/data/own",)])
def test_trials_that_would_share_their_files_are_refused(load, text, is_here, assignments):
    assert load(text, is_here=is_here).name == "base"
    with pytest.raises(InputError, match="every trial would"):
        load(text, *assignments, name="t1", is_here=is_here)


@pytest.mark.parametrize(
    ("text", "assignments"),
    [
        ("args: [--save, '500', --output, json, --data_dir, /data/set, --log_dir, /data/logs]", ()),
        ("args: [--output_dir, '${HOSTPREP_OUTPUT_DIR}/x', --out, /dev/null]", ()),
        ("output_dir: /data/o\nargs: [--out, /data/o]", ["args.1=/data/o/t1"]),
        ("output_dir: /data/o\nargs: [--out, /data/o]", ["args=[--out, /data/o/t1]"]),
        ("output_dir: /data/o\nargs: [--model, /data/o/final]", ["args.1=/data/o/final"]),
        ("output_dir: /data/o\nargs: [/data/other]", ()),
        ("resume: {checkpoints: /data/c.pt}", ["resume.checkpoints=/data/t1.pt"]),
    ],
)
def test_trials_with_files_of_their_own_are_not(load, text, assignments):
    assert load(text, *assignments, name="t1", is_here=True).name == "t1"


def test_a_list_that_is_set_as_a_whole_is_checked(load):
    with pytest.raises(InputError, match=r"--set args: args\.1 names /data/o,"):
        load("args: [--out, /data/o]", "args=[--out, /data/o, --lr, 2]", name="t1")
