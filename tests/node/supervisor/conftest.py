import sys

import pytest

from hostprep.protocol.job_spec import JobSpec
from tests.node.supervisor.harness import Supervisors

# What a stand-in job can use: `attempt` counts its launches, and seal() reports as the runtime does.
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from _hostprep_runtime.protocol.channel import Channel, Heartbeat
channel = Channel(Path(os.environ["HOSTPREP_STATE_DIR"]))
with open("attempts", "a") as file:
    file.write("x")
    attempt = file.tell()

def seal(step, stage="training"):
    checkpoint = Path.cwd().parent / "out" / f"checkpoint-{step}"
    checkpoint.mkdir(exist_ok=True)
    channel.send(Heartbeat(stage, step=step, max_steps=100, loss=0.5, checkpoint=str(checkpoint)))

def idle():
    print("idling", flush=True)
    time.sleep(600)

def start_worker():
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(f"worker-{attempt}").write_text(str(worker.pid))
"""


@pytest.fixture
def supervisors(tmp_path):
    with Supervisors(tmp_path) as supervisors:
        yield supervisors


@pytest.fixture
def job(tmp_path):
    """Makes the spec of a job that runs some Python code."""

    def make(code: str = "", **changes) -> JobSpec:
        fields = {
            "name": "demo",
            "command": [sys.executable, "-c", PRELUDE + code],
            "env": {},
            "python": sys.executable,
            "workdir": str(tmp_path / "work"),
            "output_dir": str(tmp_path / "out"),
            "state_dir": str(tmp_path / "state"),
            "files": {},
            "hosts": ["a"],
            "retries": 1,
            "stop_timeout": 60,
            "repairs": 0,
            "pin": False,
        }
        return JobSpec(**fields | changes)

    return make
