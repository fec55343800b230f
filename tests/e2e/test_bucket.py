"""Real training with `s3://`, through `hostprep job run`, against rclone's S3 server on loopback."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from hostprep.node.supervisor.processes import kill_all, orphans
from hostprep.protocol.job_state import JobState
from hostprep.protocol.results_record import FILE_NAME
from tests.node.supervisor.harness import wait_for
from tests.runtime.runs import SCRIPT
from tests.stand_ins.buckets import KEYS, S3Server
from tests.stand_ins.rclones import rclone

pytestmark = [pytest.mark.full, pytest.mark.rclone, pytest.mark.training]

# The starter script, which waits before the step that the variable HOLD names until a file `go` is there.
HOLDING = f"""
import os, runpy, time, transformers
step = transformers.Trainer.training_step
def holding(self, *arguments, **options):
    if str(self.state.global_step) == os.environ["HOLD"]:
        print("holding", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
    return step(self, *arguments, **options)
transformers.Trainer.training_step = holding
runpy.run_path({SCRIPT!r}, run_name="__main__")
"""


class Node:
    """A folder with a job and all of its local state."""

    def __init__(self, folder, server, release="oldest", hold="", copy_to="s3://bucket/runs"):
        self.folder = folder
        folder.mkdir()
        (folder / "train.py").write_text(HOLDING)
        job = {"name": "sft", "script": "train.py", "args": ["--steps", "12", "--save_steps", "4"]}
        job |= {"python": sys.executable, "processes": 1, "retries": 0, "secrets": list(KEYS)}
        job |= {"env": server.env | {"HOLD": str(hold)}, "checkpoints": {"copy_to": copy_to}}
        (folder / "job.yaml").write_text(json.dumps(job))
        path = f"{rclone(release).parent}:{os.environ['PATH']}"
        self._env = os.environ | KEYS | {"XDG_STATE_HOME": str(folder / ".state"), "PATH": path}
        self._log = folder.with_suffix(".log")

    def run(self):
        command = [sys.executable, "-m", "hostprep", "job", "run", "job.yaml", "--force"]
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=self._env, stdout=log, stderr=log)
        return self

    @property
    def output(self):
        return self._log.read_text()

    @property
    def state(self):
        return JobState.loads(next(self.folder.glob(".state/**/state.json")).read_bytes(), "state.json")

    def until(self, condition):
        wait_for(lambda: self.process.poll() is not None or condition(), 600)
        assert self.process.poll() is None, self.output
        return self

    def finished(self):
        assert (self.process.wait(600), self.state.phase) == (0, "finished"), self.output
        return self

    @property
    def weights(self):
        return re.search(r"weights sha256: (\w+)", self.output)[1]

    def end(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait()


@pytest.fixture
def server(tmp_path):
    with S3Server(tmp_path / "s3") as server:
        yield server


@pytest.fixture
def node(tmp_path, server):
    made = []

    def make(name, **options):
        made.append(Node(tmp_path / name, server, **options).run())
        return made[-1]

    yield make
    for each in made:
        if each.folder.exists():
            (each.folder / "go").touch()
        each.end()


def model_in_the_bucket(server, target):
    """As a user gets it, with the command of the manual."""
    env = KEYS | server.env | {"RCLONE_S3_ENV_AUTH": "true"}
    subprocess.run(
        [rclone("installed"), "-q", "copy", ":s3:bucket/runs/sft/_outputs", target], env=env, check=True
    )
    record = json.loads((target / FILE_NAME).read_text())
    digest = hashlib.sha256((target / "final/model.safetensors").read_bytes()).hexdigest()
    assert (record["is_final"], record["files"]["final/model.safetensors"]["sha256"]) == (True, digest)
    assert not list(target.glob("checkpoint-*"))
    return digest


def test_a_lost_node_is_replaced_from_the_bucket_and_the_model_outlives_both(node, server, tmp_path):
    calm = node("calm", copy_to=None).finished()
    lost = node("lost", hold=6)
    lost.until(lambda: "holding" in lost.output and lost.state.copied_step == 4)
    lost.process.kill()
    kill_all(lambda: orphans(str(next(lost.folder.glob(".state/**/state.json")).parent)))
    shutil.rmtree(lost.folder)

    new = node("new").finished()
    assert "restored checkpoint-4 from s3://bucket/runs" in new.output
    assert (new.weights, new.state.copied_step, new.state.results_copied) == (calm.weights, 12, True)
    shutil.rmtree(new.folder)
    assert model_in_the_bucket(server, tmp_path / "fetched") == calm.weights


def test_a_job_has_not_finished_while_the_server_is_away(node, server, tmp_path):
    job = node("node", release="newest", hold=10)
    job.until(lambda: "holding" in job.output and job.state.copied_step == 8)
    server.stop()
    (job.folder / "go").touch()
    job.until(lambda: job.state.phase == "waiting")
    weights, state = job.weights, job.state
    assert (state.cause, state.copied_step, state.results_copied) == ("copy-unreachable", 8, False)
    assert "connection refused" in state.reason

    job.end()
    assert job.state.phase == "stopped"
    job.run().until(lambda: job.state.phase == "waiting")
    server.start()
    assert "weights sha256" not in job.finished().output  # the script has not run again
    assert (job.state.copied_step, job.state.copy_problem) == (12, "")
    assert (server.folder / "bucket/runs/sft/checkpoint-12/hostprep-manifest.json").exists()
    assert model_in_the_bucket(server, tmp_path / "fetched") == weights
