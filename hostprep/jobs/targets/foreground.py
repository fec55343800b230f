"""`job run`: the same supervisor as under the unit, on this machine, without root, systemd or Ansible."""

import fcntl
import os
import platform
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from hostprep.config.catalog import Catalog
from hostprep.config.textfile import read_text
from hostprep.config.user_folders import user_folder
from hostprep.errors import HostprepError, InputError
from hostprep.jobs.environment import interpreters_at, require_runtime, require_secrets
from hostprep.jobs.file.schema import Job
from hostprep.jobs.file.trial_folders import on_another_volume, swept_folder
from hostprep.jobs.fitting import settle
from hostprep.jobs.folder import local_output_dir
from hostprep.jobs.gpus import NodeGpus, this_machine
from hostprep.jobs.launch.recipe import check_rows, refuse_urls
from hostprep.jobs.launch.spec import Placement, gpus_taken, job_spec, requirements_to_check
from hostprep.jobs.trials import local_state, local_state_dir
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.jobs import requirements
from hostprep.node.probe.storage import job_loss, lifetimes_on
from hostprep.node.supervisor.foreground import become_supervisor
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.job_spec import Start, is_folder
from hostprep.protocol.snapshot import Snapshot
from hostprep.provision.environments import EnvironmentBuild
from hostprep.runtime.checkpoints.copy_place import NO_BACKUP, CopyPlace


def run_here(job: Job, asked: Start, policy: CheckPolicy) -> NoReturn:
    if job.settings.nodes > 1:
        raise InputError(f"{job.path}: the job needs {job.settings.nodes} nodes", "Use `hostprep job start`.")
    require_runtime(job, asked.from_step)
    require_secrets(job)
    output_dir = local_output_dir(job)
    if (swept := swept_folder(str(output_dir))) and _is_on_another_volume(Path(swept), output_dir):
        raise on_another_volume(str(output_dir))
    if not asked.accept_changes and (earlier := local_state(job.settings.name, output_dir)):
        job.overrides.require_keys_of(earlier.assignments, job.settings.name)
    state_dir = local_state_dir(job.settings.name, output_dir)
    state_dir.mkdir(parents=True, exist_ok=True)
    state_dir.chmod(0o700)
    refuse_urls(job)
    check_rows(job, is_here=True)
    snapshot, start = this_machine(), replace(asked, id=uuid.uuid4().hex)
    node = NodeGpus.of(snapshot, (dict(os.environ) | job.variables).get("CUDA_VISIBLE_DEVICES"))
    if not start.force:  # now, and not only after an environment has been built
        wanted, gpus = requirements_to_check(job.settings), gpus_taken(job.settings, node.gpus)
        requirements.require(Machine(), wanted, gpus, str(output_dir))
    settled = settle(job, [node], _text_of, str(output_dir), start)
    for line in filter(None, [settled.choice, *(f"WARNING: {warning}" for warning in settled.warnings)]):
        print(f"hostprep: {line}", file=sys.stderr, flush=True)
    placement = Placement(
        hosts=[platform.node()],
        rank=0,
        main_address="127.0.0.1",
        gpus=node.gpus,
        python=_interpreter(job, snapshot),
        workdir=str(job.folder),
        output_dir=str(output_dir),
        state_dir=str(state_dir),
        check_policy=replace(policy, runs_dir=None),  # `training.runs` is for installed jobs
    )
    spec = job_spec(settled.job, placement)
    lifetimes = lifetimes_on(Machine())
    if loss := job_loss(Machine(), lifetimes, spec):
        print(f"hostprep: WARNING: {loss}. {lifetimes.job_remedy}", file=sys.stderr, flush=True)
    if spec.copy_to and (absence := CopyPlace(spec, dict(os.environ) | spec.env).absence()):
        raise InputError(f"{NO_BACKUP}: {absence}", "Mount it, or name another place.")
    if spec.copy_to and is_folder(spec.copy_to):
        _make_copy_folder(Path(spec.copy_to))
    become_supervisor(spec, start.token)


def _is_on_another_volume(folder: Path, other: Path) -> bool:
    nearest = (next(filter(Path.exists, (path, *path.parents))) for path in (folder, other))
    return len({path.stat().st_dev for path in nearest}) > 1


def _text_of(path: str) -> str | None:
    return read_text(Path(path)) if os.path.isfile(path) else None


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
    build = EnvironmentBuild.of(job.requirements, snapshot, Catalog.model_validate({}))
    name = build.name(".".join(platform.python_version_tuple()[:2]))
    environment = user_folder("XDG_CACHE_HOME", ".cache") / "envs" / name
    environment.mkdir(parents=True, exist_ok=True)
    with (environment / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (environment / paths.ENVIRONMENT_MARKER).exists():
            _build(environment, build)
    return str(environment / "bin/python")


def _build(environment: Path, build: EnvironmentBuild) -> None:
    def succeeds(*command: str | Path) -> bool:
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode == 0

    print(f"hostprep: building an environment in {environment}", file=sys.stderr, flush=True)
    listed, pip = environment / "requirements.txt", (str(environment / "bin/python"), "-m", "pip")
    listed.write_text(build.listed, encoding="utf-8")
    if succeeds(sys.executable, "-m", "venv", environment) and build.torch:
        succeeds(*pip, "install", *build.torch)  # an older torch that is not there has a fitting one on PyPI
    if not ((environment / "bin/pip").exists() and succeeds(*pip, "install", "--requirement", listed)):
        raise HostprepError(
            "the job's environment could not be built; the reason is above",
            "Correct `requirements`, or name an existing environment with `python:`.",
        )
    (environment / paths.ENVIRONMENT_LOCK).write_bytes(subprocess.check_output([*pip, "freeze"]))
    (environment / paths.ENVIRONMENT_MARKER).touch()
