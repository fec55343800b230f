"""`job run`: the same supervisor as under the unit, on this machine, without root, systemd or Ansible."""

import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import uuid
from pathlib import Path

from hostprep.checks.start_gate import health
from hostprep.config.catalog import Catalog
from hostprep.config.job import Job
from hostprep.errors import HostprepError, InputError
from hostprep.jobs.environment import Recipe, interpreters_at, require_runtime, require_secrets, user_folder
from hostprep.jobs.folder import local_output_dir
from hostprep.jobs.gpus import usable_gpus
from hostprep.jobs.launch import Placement, job_spec
from hostprep.node import paths
from hostprep.node.jobspec import Start
from hostprep.node.machine import Machine
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.hardware import pci_gpus
from hostprep.node.probe.nvml import nvml
from hostprep.node.snapshot import Request, Snapshot
from hostprep.node.supervisor import supervise
from hostprep.training.remotes import is_folder


def run_here(job: Job, from_step: int | None, force: bool) -> bool:
    """Whether the job ended without failing."""
    if job.settings.nodes > 1:
        raise InputError(f"{job.path}: the job needs {job.settings.nodes} nodes", "Use `hostprep job start`.")
    require_runtime(job, from_step)
    require_secrets(job)
    output_dir = local_output_dir(job)
    # Keyed by the output folder, so that two runs which would write the same checkpoints meet at one lock.
    digest = hashlib.sha256(os.fsencode(output_dir.resolve())).hexdigest()[:12]
    state_dir = user_folder("XDG_STATE_HOME", ".local/state") / "jobs" / f"{job.settings.name}-{digest}"
    state_dir.mkdir(parents=True, exist_ok=True)
    snapshot = take_snapshot(Machine(), Request(), [nvml, pci_gpus])
    placement = Placement(
        hosts=[platform.node()],
        rank=0,
        main_address="127.0.0.1",
        gpus=usable_gpus(snapshot, (dict(os.environ) | job.variables).get("CUDA_VISIBLE_DEVICES")),
        python=_interpreter(job, snapshot),
        workdir=str(job.folder),
        output_dir=str(output_dir),
        state_dir=str(state_dir),
    )
    spec = job_spec(job, placement)
    if spec.copy_to and is_folder(spec.copy_to):
        _make_copy_folder(Path(spec.copy_to))
    return supervise(spec, Start(uuid.uuid4().hex, from_step, force).token, health) == 0


def _make_copy_folder(folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        remedy = "Make the folder above it, or mount its volume."
        raise InputError(f"checkpoints.copy_to: cannot make {folder}: {error.strerror}", remedy) from None


def _interpreter(job: Job, snapshot: Snapshot) -> str:
    if job.settings.image is not None:
        return job.settings.python or "python3"
    if job.requirements is None:
        assert job.settings.python is not None
        named = interpreters_at(str(job.folder / Path(job.settings.python).expanduser()))
        return next(filter(os.path.isfile, named), named[0])
    recipe = Recipe.of(job.requirements, snapshot, Catalog.model_validate({}))
    name = recipe.name(".".join(platform.python_version_tuple()[:2]))
    environment = user_folder("XDG_CACHE_HOME", ".cache") / "envs" / name
    environment.mkdir(parents=True, exist_ok=True)
    with (environment / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (environment / paths.ENVIRONMENT_MARKER).exists():
            _build(environment, recipe)
    return str(environment / "bin/python")


def _build(environment: Path, recipe: Recipe) -> None:
    def succeeds(*command: str | Path) -> bool:
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode == 0

    print(f"hostprep: building an environment in {environment}", file=sys.stderr, flush=True)
    listed, pip = environment / "requirements.txt", (str(environment / "bin/python"), "-m", "pip")
    listed.write_text(recipe.listed, encoding="utf-8")
    if succeeds(sys.executable, "-m", "venv", environment) and recipe.torch:
        succeeds(*pip, "install", *recipe.torch)  # an older torch that is not there has a fitting one on PyPI
    if not ((environment / "bin/pip").exists() and succeeds(*pip, "install", "--requirement", listed)):
        raise HostprepError(
            "the job's environment could not be built; the reason is above",
            "Correct `requirements`, or name an existing environment with `python:`.",
        )
    (environment / paths.ENVIRONMENT_LOCK).write_bytes(subprocess.check_output([*pip, "freeze"]))
    (environment / paths.ENVIRONMENT_MARKER).touch()
