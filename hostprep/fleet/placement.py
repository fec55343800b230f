"""Which hosts a job runs on. That comes from the whole inventory, never from --limit or from who answered."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hostprep.config.job import Job
from hostprep.config.textfile import did_you_mean
from hostprep.errors import HostprepError, InputError
from hostprep.fleet.bundle import node_program
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory_files import files_of
from hostprep.jobs.folder import pack
from hostprep.node.probe.records import jobs
from hostprep.node.wording import counted
from hostprep.topics.host import Part
from hostprep.topics.job import Command, Deployment, job_part


def deployment_of(fleet: Fleet, job: Job, command: Command) -> Deployment:
    _first_nodes(fleet, job)
    connection = fleet.connection
    # Inventories and the files that flags name hold keys and passwords.
    named = [Path(option.partition("=")[2].rpartition("@")[2]) for option in connection.options]
    private = [*files_of(connection.inventories), *filter(_is_file, named)]
    return Deployment(job, pack(job, private), node_program(), command, fleet.run.id)


def _is_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file()
    return False


def job_parts(fleet: Fleet, deployments: Iterable[Deployment]) -> list[Part]:
    parts = []
    for deployment in deployments:
        nodes = nodes_of(fleet, deployment)
        absent = [name for name in nodes if name not in fleet.selected or name in fleet.failures]
        parts.append(job_part(deployment, nodes, absent if len(nodes) > 1 else []))
    return parts


def nodes_of(fleet: Fleet, deployment: Deployment) -> list[str]:
    """A job stays where its checkpoints are, even when the inventory is put in another order."""
    if fleet.connection.is_local:
        return [host.name for host in fleet.hosts().values()]
    for snapshot in fleet.snapshots.values():
        with suppress(HostprepError):
            installed = snapshot[jobs].get(deployment.name)
            if installed and installed["hosts"] and _still_fits(fleet, deployment.job, installed["hosts"]):
                return installed["hosts"]
    return _first_nodes(fleet, deployment.job)


def _still_fits(fleet: Fleet, job: Job, nodes: Sequence[str]) -> bool:
    return len(nodes) == job.settings.nodes and set(nodes) <= set(_candidates(fleet, job))


def _candidates(fleet: Fleet, job: Job) -> list[str]:
    inventory = fleet.inventory
    if not job.settings.hosts or fleet.connection.is_local:
        return list(inventory.hosts)
    named = []
    for name in job.settings.hosts:
        if name not in inventory.hosts and name not in inventory.groups:
            remedy = did_you_mean(name, [*inventory.hosts, *inventory.groups])
            raise InputError(
                f"{job.path}: hosts: {name!r} is not among the hosts and groups being prepared", remedy
            )
        named += [host for host in inventory.groups.get(name, [name]) if host in inventory.hosts]
    return list(dict.fromkeys(named))


def _first_nodes(fleet: Fleet, job: Job) -> list[str]:
    candidates = _candidates(fleet, job)
    if len(candidates) < job.settings.nodes:
        problem = (
            f"the job needs {counted(job.settings.nodes, 'node')}, and has {len(candidates)} to choose from"
        )
        raise InputError(f"{job.path}: {problem}", "Lower `nodes`, or add hosts to the inventory.")
    return candidates[: job.settings.nodes]
