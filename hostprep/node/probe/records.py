"""hostprep's own records on the node."""

import os
from typing import TypedDict

from hostprep.node import applied as applied_file
from hostprep.node import job_removal, paths
from hostprep.node import jobs as installed_jobs
from hostprep.node import journal as journal_files
from hostprep.node.ledger import Ledger, Owned
from hostprep.node.machine import Machine, UnsupportedError
from hostprep.node.snapshot import Request, section
from hostprep.node.writer.guard import Guard
from hostprep.node.writer.locking import Lease, current_lease


class Ownership(TypedDict):
    owned: dict[str, Owned]
    pending_reloads: list[str]
    unconfirmed_run: str | None


@section
def ledger(machine: Machine, request: Request) -> Ownership:
    stored, guard = Ledger.load(machine), Guard.load(machine)
    return Ownership(
        owned=stored.owned,
        pending_reloads=stored.pending_reloads,
        unconfirmed_run=guard.run if guard else None,
    )


@section
def lease(machine: Machine, request: Request) -> Lease | None:
    return current_lease(machine)


@section
def applied(machine: Machine, request: Request) -> applied_file.Applied | None:
    return applied_file.load(machine)


@section
def journal(machine: Machine, request: Request) -> list[journal_files.Run]:
    if not request.journal:
        raise UnsupportedError("it was not asked for")
    return journal_files.runs(machine)


@section
def environment_locks(machine: Machine, request: Request) -> dict[str, str]:
    """What pip installed, by environment, so that a job's next node can get the same."""
    found = machine.glob(f"{paths.ENVIRONMENTS}/*/{paths.ENVIRONMENT_LOCK}")
    return {os.path.dirname(path): machine.text(path) or "" for path in found}


@section
def jobs(machine: Machine, request: Request) -> dict[str, installed_jobs.Status]:
    return installed_jobs.statuses(machine)


@section
def removed_jobs(machine: Machine, request: Request) -> dict[str, job_removal.Removed]:
    return job_removal.removed_jobs(machine)
