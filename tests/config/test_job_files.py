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
        ("script: train.py\nactions: {gpu-oom: retry}", "'gpu-oom' is not a cause"),
        ("script: train.py\nignore_checks: gpu.cuont", "Did you mean 'gpu.count'?"),
        ("script: train.py\ncheckpoints: {every: soon}", "write it like 90s"),
        ("script: train.py\ncheckpoints: {copy_to: 'ftp://host/x'}", "no ftp:// addresses"),
        ("script: train.py\nruntime: false\ncheckpoints: {keep: 2}", "needs the runtime"),
        ("script: train.py\nimage: a/b\nrequirements: [peft]", "image or requirements"),
        ("script: train.py\nimage: --privileged", "is not an image"),
        ("script: train.py\naccelerate: ds.json", "has no distributed_type"),
        ("command: [run]\nlauncher: torchrun", "starts its own launcher"),
    ],
)
def test_mistakes_are_named(job, text, said):
    with pytest.raises(InputError) as refusal:
        job(text, **{"ds.json": '{"a": 1,\n}'})
    assert said in f"{refusal.value.message} {refusal.value.remedy}"


@pytest.mark.parametrize(
    "text",
    [
        "webhook: https://hooks.example/hush",
        "pip: {index: 'https://me:hush@pypi.example/simple'}",
        "checkpoints: {copy_to: ':s3,secret_access_key=hush:bucket'}",
    ],
)
def test_a_secret_in_the_file_is_refused_without_being_repeated(job, text):
    with pytest.raises(InputError) as refusal:
        job(f"script: train.py\n{text}")
    assert "hush" not in refusal.value.message + refusal.value.remedy


def test_a_bucket_and_a_wheelhouse_are_put_as_their_tools_want_them(job):
    loaded = job("script: train.py\ncheckpoints: {copy_to: 's3://runs/a'}\npip: {wheelhouse: /my wheels}")
    assert loaded.settings.checkpoints.copy_to == ":s3,env_auth=true:runs/a"
    assert loaded.requirements[:2] == ["--no-index", "--find-links file:///my%20wheels"]


def test_an_accelerate_file_keeps_its_types_and_its_choice_of_gpus(job):
    own = (
        "distributed_type: DEEPSPEED\nmixed_precision: no\ngpu_ids: 2,3\ndeepspeed_config: {zero_stage: 3}\n"
    )
    loaded = job("script: train.py\naccelerate: own.yaml", **{"own.yaml": own})
    assert loaded.accelerate_config["mixed_precision"] == "no"
    assert loaded.accelerate_config["deepspeed_config"] == {"zero_stage": 3}
    assert (loaded.variables, "deepspeed" in loaded.requirements) == ({"CUDA_VISIBLE_DEVICES": "2,3"}, True)


def test_real_deepspeed_files_are_taken_whole(job, captures):
    paths = sorted(captures.glob("deepspeed-configs/*.json"))
    assert paths
    for path in paths:
        assert job(f"script: train.py\ndeepspeed: {path}").deepspeed_config == json.loads(path.read_text())
