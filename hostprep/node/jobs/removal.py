"""Taking a job off this node, and what the node still knows of it afterwards."""

import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, cast

from hostprep.errors import HostprepError
from hostprep.node.jobs import status
from hostprep.node.jobs.units import stop_unit
from hostprep.node.system import files, store
from hostprep.node.system.machine import Machine
from hostprep.node.writer.ledger import Ledger
from hostprep.node.writer.locking import exclusively
from hostprep.protocol import job_state, paths
from hostprep.protocol.job_status import LastDeployment, RemovedJob
from hostprep.protocol.paths import JobPaths

VERSION = 1


def removed_jobs(machine: Machine, only: str | None = None) -> dict[str, RemovedJob]:
    found = {}
    for name in [only] if only else machine.names(paths.JOBS):
        is_candidate = machine.exists(JobPaths(name).removed) and not status.is_installed(machine, name)
        if is_candidate and (trace := _load(machine, name)):
            found[name] = RemovedJob(**trace, has_finished=_has_finished(machine, name))
    return found


def _load(machine: Machine, name: str) -> LastDeployment | None:
    stored = store.load(machine, JobPaths(name).removed, VERSION)
    return None if stored is None else _completed(stored)


def _completed(known: Mapping[str, Any]) -> LastDeployment:
    fields = {"spare_hosts": [], "replacements": [], "assignment": 0, **known}
    return cast(LastDeployment, {name: fields[name] for name in LastDeployment.__annotations__})


def _save(machine: Machine, name: str, trace: LastDeployment) -> None:
    store.save(machine, JobPaths(name).removed, VERSION, dict(trace))


def _has_finished(machine: Machine, name: str) -> bool:
    try:
        state = status.stored_state(machine, name)
    except HostprepError:
        return False  # the supervisor refuses to start on a damaged state
    return state is not None and state.phase == "finished"


def remove(machine: Machine, name: str) -> None:
    """Its state and its place stay for the next deployment, and so do its working folder and outputs."""
    stop_unit(machine, name)
    with exclusively(machine):
        if trace := _trace(machine, name):
            _save(machine, name, trace)
        _uninstall(machine, name, keeps_state=True)


def leave(machine: Machine, name: str, hosts: list[str], deployed_by: str) -> None:
    """The job has been deployed to other hosts. This node remembers which, for when they do not answer."""
    was_installed = status.is_installed(machine, name)
    if was_installed:
        stop_unit(machine, name)
    with exclusively(machine):
        if last := _trace(machine, name):
            now = {"place": last["place"], "hosts": hosts, "rank": None, "deployed_by": deployed_by}
            _save(machine, name, _completed(now))
        # The run goes on without this node, whose state would mislead it if it joined again.
        goes_on = last is not None and last["rank"] is not None and bool(set(last["hosts"]) & set(hosts))
        if was_installed or goes_on:
            _uninstall(machine, name, keeps_state=not goes_on)


def _trace(machine: Machine, name: str) -> LastDeployment | None:
    now = status.status(machine, name) if status.is_installed(machine, name) else None
    if now is None or now["place"] is None:
        return _load(machine, name)
    return _completed(now)


def _uninstall(machine: Machine, name: str, keeps_state: bool) -> None:
    job, ledger = JobPaths(name), Ledger.load(machine)
    as_started = [f"file:{path}" for path in (job.spec, job.unit_file, job.volumes_unit_file)]
    for key, owned in list(ledger.owned.items()):
        if owned["part"] == f"job.{name}" or key in as_started:
            del ledger.owned[key]
    ledger.save(machine)
    files.remove(machine, job.unit_file)
    files.remove(machine, job.hold)
    files.remove(machine, job.volumes_unit_file)
    machine.run("systemctl", "reset-failed", "--", job.unit)

    # Root's until the next deployment, which may be for another user.
    for folder in (job.folder, job.state_dir):
        files.write_folder(machine, folder, files.Permissions.ours(0o700))
    state_file, state = f"{job.state_dir}/{job_state.FILE_NAME}", None
    with suppress(HostprepError):  # a link or a pipe in its place
        state = files.read(machine, state_file) if keeps_state else None
    _empty(machine, job.state_dir, but=[state_file] if state else [])
    if state:
        files.write(machine, state_file, files.File.ours(state.data))
    _empty(machine, job.folder, but=[job.state_dir, job.removed, job.start_token])
    # Last, so that a removal that was cut short can be repeated.
    files.remove(machine, job.start_token)


def _empty(machine: Machine, folder: str, but: Collection[str]) -> None:
    for name in machine.names(folder):
        path = machine.path(folder) / name
        if f"{folder}/{name}" in but:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            os.unlink(path)
