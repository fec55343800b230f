"""`doctor:` in hostprep.yaml reaches the preflight of jobs that are not deployed to hosts."""

import json
import sys
from pathlib import Path

import pytest

from hostprep.cli import job_moving, job_starting
from hostprep.errors import InputError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.protocol import ray_export

RULES = "doctor: {gpus: 8, silence: [gpu.ecc], thresholds: {gpu.memory.retired_pages: 63}}"
THRESHOLDS = {"gpu.memory.retired_pages": 63}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("job").mkdir()
    Path("job/train.py").write_text("print()")
    Path("job/job.yaml").write_text(json.dumps({"name": "a", "script": "train.py", "python": sys.executable}))


@pytest.fixture
def policy_of_a_run(monkeypatch):
    specs = []
    monkeypatch.setattr("hostprep.jobs.targets.foreground.become_supervisor", lambda s, _: specs.append(s))

    def run(**options):
        job_starting.run(Path("job/job.yaml"), **options)
        return CheckPolicy(**specs.pop().site)

    return run


def test_job_run_follows_the_file_here_or_the_one_that_is_named(policy_of_a_run):
    assert policy_of_a_run() == CheckPolicy()
    Path("hostprep.yaml").write_text(RULES)
    assert policy_of_a_run() == CheckPolicy(["gpu.ecc"], THRESHOLDS, gpus=8)
    Path("other.yaml").write_text("doctor: {silence: amd.*}")
    assert policy_of_a_run(config=Path("other.yaml")) == CheckPolicy(["amd.*"])


def test_job_run_does_not_pass_over_a_mistake_in_it(policy_of_a_run):
    Path("hostprep.yaml").write_text("doctor: {silence: gpu.eec}")
    with pytest.raises(InputError, match="matches no check"):
        policy_of_a_run()


def test_an_export_carries_it_without_the_number_of_gpus():
    Path("hostprep.yaml").write_text(RULES)
    job_moving.export(Path("job/job.yaml"), job_moving.ExportTarget.RAY, Path("out"))
    specs = json.loads(Path("out", ray_export.FILE_NAME).read_text())["specs"]
    assert CheckPolicy(**specs["gpu"]["site"]) == CheckPolicy(["gpu.ecc"], THRESHOLDS)
