"""The starter script as a job on CPU ranks, and what its runs show."""

import re
import sys
from pathlib import Path

import pytest

from hostprep.assets import STARTER
from hostprep.jobs.file.schema import Job, JobFile
from hostprep.jobs.launch.spec import Placement, job_spec
from hostprep.protocol.job_spec import JobSpec
from tests.node.supervisor.harness import Supervised

SCRIPT = str(STARTER / "job" / "train.py")
FAULTY = str(Path(__file__).with_name("faulty.py"))
ARGS = ["--steps", "18", "--save_steps", "4"]
ENGINES = {
    None: "DistributedDataParallel, stage 0",
    "zero1": "DeepSpeedEngine, stage 1",
    "zero2": "DeepSpeedEngine, stage 2",
    "zero2-offload": "DeepSpeedEngine, stage 2",
    "zero3": "DeepSpeedEngine, stage 3",
    "zero3-offload": "DeepSpeedEngine, stage 3",
}


def make_spec(
    root: Path,
    deepspeed: str | None,
    env: dict[str, str] | None = None,
    *,
    processes: int = 2,
    gpus: int = 0,
    node: int | None = None,
    output: Path | None = None,
    target: str = SCRIPT,
    accelerate_config: dict | None = None,
    python: str = sys.executable,
    **settings: object,
) -> JobSpec:
    args = settings.pop("args", ARGS)
    entry = {"script": FAULTY, "args": [target, *args]} if env else {"script": SCRIPT, "args": args}
    file = JobFile(name="test", processes=processes, deepspeed=deepspeed, env=env or {}, **entry | settings)
    placement = Placement(
        hosts=["a"] if node is None else ["a", "b"],
        rank=node or 0,
        main_address="127.0.0.1",
        gpus=[str(index) for index in range(gpus)],
        python=python,
        workdir=str(root / "work"),
        output_dir=str(output or root / "out"),
        state_dir=str(root / "state"),
    )
    return job_spec(Job(file, root / "job.yaml", None, None, accelerate_config), placement)


def weights(run: Supervised) -> str:
    return re.findall(r"weights sha256: ([0-9a-f]{64})", run.output)[-1]


def resumed_steps(run: Supervised) -> list[int]:
    return [int(step) for step in re.findall(r"hostprep: resuming from \S+checkpoint-(\d+)", run.output)]


def zero_a_block(checkpoint: Path) -> None:
    largest = max((path for path in checkpoint.rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)
    with open(largest, "r+b") as file:
        file.seek(largest.stat().st_size // 2)
        file.write(bytes(4096))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)
