"""Which hosts a job runs on. That comes from the whole inventory, never from --limit or from who answered."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hostprep.bundle import node_program
from hostprep.config.job import Job
from hostprep.config.textfile import did_you_mean
from hostprep.errors import HostprepError, InputError
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory_files import files_of
from hostprep.jobs.fitting import settle
from hostprep.jobs.folder import pack
from hostprep.jobs.gpus import Node
from hostprep.jobs.recipe import check_rows, refuse_urls
from hostprep.node.jobs import Status
from hostprep.node.jobspec import Start
from hostprep.node.jobstate import ACTIVE
from hostprep.node.probe.records import environment_locks, jobs
from hostprep.node.wording import counted, some_of
from hostprep.topics.cluster import remembered_peers
from hostprep.topics.host import Host, Part
from hostprep.topics.job import Command, Deployment, Layout, job_part
from hostprep.topics.resources import Note


def deployment_of(fleet: Fleet, job: Job, command: Command, orders: Start | None = None) -> Deployment:
    _require_enough_nodes(fleet, job)
    refuse_urls(job)
    check_rows(job, is_here=False)
    connection = fleet.connection
    # Inventories and the files that flags name hold keys and passwords.
    named = [Path(option.partition("=")[2].rpartition("@")[2]) for option in connection.options]
    private = [*files_of(connection.inventories), *filter(_is_file, named)]
    token = replace(orders or Start(), id=fleet.run.id).token
    return Deployment(job, pack(job, private), node_program(), command, token)


def _is_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file()
    return False


def job_parts(fleet: Fleet, deployments: Iterable[Deployment]) -> list[Part]:
    parts = []
    for deployment in deployments:
        nodes = nodes_of(fleet, deployment)
        locked = replace(_settled(fleet, deployment, nodes), locks=_locks(fleet, nodes))
        parts.append(job_part(locked, nodes, list(_obstacles(fleet, deployment, nodes))))
    return parts


def _settled(fleet: Fleet, deployment: Deployment, nodes: list[str]) -> Deployment:
    """Once for all its nodes, which must agree."""
    job, subject, hosts = deployment.job, f"job {deployment.name}", fleet.hosts()
    seen = [host for host in hosts.values() if host.name in nodes]
    if not seen:
        return deployment

    def read(path: str) -> str | None:
        found = seen[0].snapshot.state("file", path)
        return str(found["content"]) if found else None

    def node(host: Host) -> Node:
        return Node.of(host.snapshot, (host.config.training.env | job.variables).get("CUDA_VISIBLE_DEVICES"))

    try:
        output_dir, start = Layout.of(job, seen[0].config).output_dir, Start.of(deployment.token)
        settled = settle(job, map(node, seen), read, output_dir, start)
    except HostprepError as error:
        return replace(deployment, remarks=[Note("error", subject, error.message, error.remedy)])
    remarks = [Note("warning", subject, warning) for warning in settled.warnings]
    return replace(
        deployment,
        job=settled.job,
        remarks=remarks + [Note("chosen", subject, settled.choice)] * bool(settled.choice),
    )


def _locks(fleet: Fleet, nodes: list[str]) -> dict[str, str]:
    locks: dict[str, str] = {}
    for name in reversed(nodes):
        with suppress(HostprepError, KeyError):
            locks |= fleet.snapshots[name][environment_locks]
    return locks


def _obstacles(fleet: Fleet, deployment: Deployment, nodes: list[str]) -> Iterator[Note]:
    subject, found = f"job {deployment.name}", _installed(fleet, deployment.name)
    absent = [name for name in nodes if name not in fleet.selected or name in fleet.failures]
    if absent and len(nodes) > 1:
        yield Note(
            "error",
            subject,
            f"it cannot start without {some_of(absent)}",
            "Run this for all its nodes at once.",
        )
    if fleet.connection.is_local:
        return
    if elsewhere := [
        name for name, status in found.items() if status["state"] in ACTIVE and name not in nodes
    ]:
        yield Note(
            "error", subject, f"it is still running on {some_of(elsewhere)}", "`hostprep job stop` it first."
        )
    # A host that no apply has reached cannot have it.
    known = remembered_peers(fleet.snapshots)
    silent = [
        name for name in _candidates(fleet, deployment.job) if name in fleet.failures and name not in nodes
    ]
    if not found and (unsure := [name for name in silent if name in known]):
        remedy = "Try again once it answers, or name the job's `hosts:` in its file."
        yield Note("error", subject, f"{some_of(unsure)} did not answer, and may have it already", remedy)


def _installed(fleet: Fleet, name: str) -> dict[str, Status]:
    found = {}
    for host, snapshot in fleet.snapshots.items():
        with suppress(HostprepError, KeyError):
            found[host] = snapshot[jobs][name]
    return found


def nodes_of(fleet: Fleet, deployment: Deployment) -> list[str]:
    """A job stays where its checkpoints are, even when the inventory is put in another order."""
    if fleet.connection.is_local:
        return [host.name for host in fleet.hosts().values()]
    candidates, wanted = _candidates(fleet, deployment.job), deployment.job.settings.nodes
    placed = [installed["hosts"] for installed in _installed(fleet, deployment.name).values()]
    # The latest placement is the one that has lost the fewest of its nodes.
    had = min(placed, key=lambda hosts: (len(hosts) != wanted, len({*hosts} - {*candidates})), default=[])
    if len(had) != wanted:
        had = [host for host in had if host in candidates]
    # A new node takes the rank of the one that has gone, since the others hold their own ranks' shards.
    spare = iter(host for host in candidates if host not in had)
    ranks = [*had, *[""] * wanted][:wanted]
    return [host if host in candidates else next(spare) for host in ranks]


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


def _require_enough_nodes(fleet: Fleet, job: Job) -> None:
    candidates = _candidates(fleet, job)
    if len(candidates) < job.settings.nodes:
        problem = (
            f"the job needs {counted(job.settings.nodes, 'node')}, and has {len(candidates)} to choose from"
        )
        raise InputError(f"{job.path}: {problem}", "Lower `nodes`, or add hosts to the inventory.")
