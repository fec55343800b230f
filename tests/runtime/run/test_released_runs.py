"""Runs that the previous release began, through `hostprep job run` of each."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests import released
from tests.runtime.toy_job import HERE, PRELUDE

pytestmark = pytest.mark.training

NOW = [sys.executable, "-m", "hostprep"]
# `job run` becomes the supervisor, which takes SIGTERM for a stop.
STOP = """
import time
def stop():
    os.kill(int(Path("supervisor.log").read_text()), signal.SIGTERM)
    while not Path(os.environ["HOSTPREP_STATE_DIR"], "stop-request").exists():
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return [released.unpack(tmp_path_factory.mktemp("released"))]


@pytest.fixture
def run(tmp_path, toy):
    shutil.copy(HERE / "toy.py", tmp_path)

    def job_run(hostprep, code, *flags, status=0, **settings):
        (tmp_path / "train.py").write_text(PRELUDE + STOP + code)
        job = {"name": "j", "python": sys.executable, "command": [*toy.python.split(), "train.py"]}
        (tmp_path / "job.yaml").write_text(json.dumps(job | {"retries": 0} | settings))
        (tmp_path / "steps.log").write_text("")
        env = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
        command = [*hostprep, "job", "run", "job.yaml", "--force", *flags]
        with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as process:
            (tmp_path / "supervisor.log").write_text(str(process.pid))
            output = process.stdout.read()
        assert process.returncode == status, output
        return output, [json.loads(line) for line in (tmp_path / "steps.log").read_text().splitlines()]

    return job_run


def last_weights(folder):
    return json.loads((folder / "weights.log").read_text().splitlines()[-1])[1]


def test_one_that_was_stopped_half_way_is_compared_adopted_and_ends_with_identical_weights(
    tmp_path, before, run, calm
):
    assert "saved at step 5" in run(before, "train(at={5: stop})")[0]
    output, steps = run(NOW, "train(learning_rate=0.5, batch=3, rows=range(60))", status=1)
    assert "(learning_rate: 0.01 -> 0.5; global batch: 2 -> 3; data: 30 rows -> 60 rows" in output
    assert steps == []

    assert [step["step"] for step in run(NOW, "train()")[1]] == [6, 7, 8, 9, 10]
    assert last_weights(tmp_path) == calm.finish("train()").weights["a"]
    assert json.loads((tmp_path / "runs/j/checkpoint-5/hostprep-manifest.json").read_text())["run_id"]


def test_one_takes_a_new_rate_and_batch_at_its_row(before, run, calm):
    first = run(before, "train(max_steps=40, at={19: stop})")[1]
    second = run(NOW, "train(max_steps=40, batch=3, learning_rate=0.004)", "--accept-changes")[1]
    assert second[0]["rate"] == pytest.approx(0.004 * (1 - 19 / 40))
    rows = [row for step in first + second for row in step["rows"]]
    assert (
        rows
        == [row for step in calm.finish("train(max_steps=60)").steps for row in step["rows"]][: len(rows)]
    )


def test_the_copy_of_a_folder_outside_the_output_is_found_by_that_folder_alone(
    tmp_path, before, run, copy_folder
):
    copies = {"checkpoints": {"copy_to": str(copy_folder)}}
    run(before, "train('sft/checkpoints', at={5: stop})", **copies)
    for folder in ("state", "sft"):
        shutil.rmtree(tmp_path / folder)
    steps = run(NOW, "train('dpo/checkpoints', max_steps=2); train('sft/checkpoints')", **copies)[1]
    assert [step["step"] for step in steps] == [1, 2, 6, 7, 8, 9, 10]


def test_copies_on_the_same_disk_are_refused_and_resume_once_moved(tmp_path, before, run, copy_folder):
    beside = {"checkpoints": {"copy_to": str(tmp_path / "copy")}}
    run(before, "train('sft', at={5: stop})", **beside)
    shutil.rmtree(tmp_path / "sft")
    said, steps = run(NOW, "train('sft')", status=1, **beside)
    assert ("checkpoints.copy_to is no backup" in said, steps) == (True, [])

    shutil.move(*(tmp_path / "copy").iterdir(), copy_folder)
    steps = run(NOW, "train('sft')", checkpoints={"copy_to": str(copy_folder)})[1]
    assert [step["step"] for step in steps] == [6, 7, 8, 9, 10]


def test_the_files_of_a_plain_script_are_protected_too(before, run):
    script = "Path(OUT, 'model.pt').write_text('90'); kill()"
    run(before, script, status=1)
    assert "`resume: self`" in run(NOW, script, status=1)[0]
