"""`job run`: the same supervisor as under the unit, on this machine, without root, systemd or Ansible."""

import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import uuid
from pathlib import Path

from hostprep.config.job import Job
from hostprep.errors import HostprepError, InputError
from hostprep.jobs.environment import environment_name, require_secrets, user_folder
from hostprep.jobs.folder import local_output_dir
from hostprep.jobs.gpus import usable_gpus
from hostprep.jobs.launch import Placement, job_spec
from hostprep.node import paths
from hostprep.node.machine import Machine
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.hardware import pci_gpus
from hostprep.node.probe.nvml import nvml
from hostprep.node.snapshot import Request
from hostprep.node.supervisor import supervise


def run_here(job: Job) -> bool:
    """Whether the job ended without failing."""
    if job.settings.nodes > 1:
        raise InputError(f"{job.path}: the job needs {job.settings.nodes} nodes", "Use `hostprep job start`.")
    require_secrets(job)
    output_dir = local_output_dir(job)
    # Keyed by the output folder, so that two runs which would write the same checkpoints meet at one lock.
    digest = hashlib.sha256(os.fsencode(output_dir.resolve())).hexdigest()[:12]
    state_dir = user_folder("XDG_STATE_HOME", ".local/state") / "jobs" / f"{job.settings.name}-{digest}"
    state_dir.mkdir(parents=True, exist_ok=True)
    placement = Placement(
        hosts=[platform.node()],
        rank=0,
        main_address="127.0.0.1",
        gpus=_visible_gpus(job),
        python=_interpreter(job),
        workdir=str(job.folder),
        output_dir=str(output_dir),
        state_dir=str(state_dir),
    )
    return supervise(job_spec(job, placement), uuid.uuid4().hex) == 0


def _visible_gpus(job: Job) -> int:
    snapshot = take_snapshot(Machine(), Request(), [nvml, pci_gpus])
    return usable_gpus(snapshot, (dict(os.environ) | job.settings.env).get("CUDA_VISIBLE_DEVICES"))


def _interpreter(job: Job) -> str:
    if job.requirements is None:
        assert job.settings.python is not None
        return str(job.folder / Path(job.settings.python).expanduser())
    version = ".".join(platform.python_version_tuple()[:2])
    environment = (
        user_folder("XDG_CACHE_HOME", ".cache") / "envs" / environment_name(job.requirements, version)
    )
    environment.mkdir(parents=True, exist_ok=True)
    with (environment / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (environment / paths.ENVIRONMENT_MARKER).exists():
            _build(environment, job.requirements)
    return str(environment / "bin/python")


def _build(environment: Path, requirements: list[str]) -> None:
    print(f"hostprep: building an environment in {environment}", file=sys.stderr, flush=True)
    listed = environment / "requirements.txt"
    listed.write_text("".join(f"{line}\n" for line in requirements), encoding="utf-8")
    for command in (
        [sys.executable, "-m", "venv", str(environment)],
        [str(environment / "bin/python"), "-m", "pip", "install", "--requirement", str(listed)],
    ):
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode != 0:
            raise HostprepError(
                "the job's environment could not be built; the reason is above",
                "Correct `requirements`, or name an existing environment with `python:`.",
            )
    (environment / paths.ENVIRONMENT_MARKER).touch()
