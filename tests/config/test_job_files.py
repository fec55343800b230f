import json

import pytest

from hostprep.config.job_loading import load_job
from hostprep.errors import InputError


@pytest.fixture
def job(tmp_path):
    def load(text, **files):
        for name, content in ({"train.py": "", "job.yaml": f"name: demo\n{text}"} | files).items():
            (tmp_path / name).write_text(content)
        return load_job(tmp_path / "job.yaml")

    return load


def test_arguments_stay_as_typed(job):
    assert job("script: train.py\nargs: [--lr, 2e-4, 3.10, no, 007]").settings.args == [
        "--lr",
        "2e-4",
        "3.10",
        "no",
        "007",
    ]


def test_requirements_follow_includes_and_gain_what_the_launcher_needs(job):
    files = {"requirements.txt": "# ours\n-r base.txt\npeft  # adapters\n", "base.txt": "Accelerate>=1\n"}
    loaded = job("script: train.py\ndeepspeed: zero2", **files)
    assert loaded.requirements == ["Accelerate>=1", "peft", "deepspeed", "ninja"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("script: trian.py", "job.yaml:2: script: there is no file"),
        ("scrpit: train.py", "Did you mean 'script'?"),
        ("script: train.py\nmodule: a", "exactly one of"),
        ("script: train.py\nargs: --lr 1", "job.yaml:3: args: expected a list"),
        ("script: train.py\nprocesses: many", "'auto' or a whole number"),
        ("script: train.py\ndeepspeed: zero-2", "Did you mean 'zero2'?"),
        ("script: train.py\ndeepspeed: ds.json", "ds.json:2: this is not valid JSON"),
        ("script: train.py\nrequirements: ['-e .']", "refers to a local file"),
        ("script: train.py\nenv: {A: b}\nsecrets: A", "in both env and secrets"),
    ],
)
def test_mistakes_are_named(job, text, said):
    with pytest.raises(InputError) as refusal:
        job(text, **{"ds.json": '{"a": 1,\n}'})
    assert said in f"{refusal.value.message} {refusal.value.remedy}"


def test_real_deepspeed_files_are_taken_whole(job, captures):
    paths = sorted(captures.glob("deepspeed-configs/*.json"))
    assert paths
    for path in paths:
        assert job(f"script: train.py\ndeepspeed: {path}").deepspeed_config == json.loads(path.read_text())
