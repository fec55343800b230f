"""Which hosts a job runs on. A job that has nodes keeps them, whatever --limit says and whoever answers."""

from typing import Literal

from hostprep.config.textfile import did_you_mean
from hostprep.errors import InputError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.file.schema import Job
from hostprep.jobs.location import JobLocation
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.provision.host import hosts_of
from hostprep.wording import counted


def nodes_of(fleet: Fleet, deployment: Deployment) -> list[str]:
    """A job stays where its checkpoints are, even when the inventory is put in another order."""
    if fleet.connection.is_local:
        return [host.name for host in hosts_of(fleet).values()]
    if deployment.chosen is not None:
        return list(deployment.chosen)
    candidates, wanted = _candidates(fleet, deployment.job), deployment.job.settings.nodes
    found, spares = JobLocation.seen_by(fleet, deployment.name), named_in(fleet, deployment.job, "spares")
    had = found.hosts
    if deployment.preferred and not (had or deployment.job.settings.hosts):
        candidates = [host for host in deployment.preferred if host not in spares]
    # A host that has stepped in keeps its rank for as long as the one that it replaced would have.
    heirs, known = {*candidates}, fleet.inventory.hosts
    for each in found.replacements:
        is_named = each["old"] in heirs or each["old"] not in known or not deployment.job.settings.hosts
        heirs |= {each["new"]} & known.keys() if is_named else set()
    if len(had) != wanted:
        had = [host for host in had if host in heirs]
    ranks = [host if host in heirs else "" for host in [*had, *[""] * wanted][:wanted]]
    # A new node takes the rank of the one that has gone, since the others hold their own ranks' shards.
    replaced = {each["old"] for each in found.replacements}
    free = sorted(
        (host for host in dict.fromkeys([*candidates, *spares]) if host not in ranks),
        key=replaced.__contains__,
    )
    return [host or free.pop(0) for host in ranks]


def spares_in(fleet: Fleet, deployment: Deployment) -> list[str]:
    """Those that the job file names. For one that has got a rank, the host that lost it stands in."""
    if deployment.chosen_spares is not None:
        return list(deployment.chosen_spares)
    named, nodes = named_in(fleet, deployment.job, "spares"), nodes_of(fleet, deployment)
    earlier = JobLocation.seen_by(fleet, deployment.name).spares
    former = [host for host in earlier if host in fleet.inventory.hosts and host not in (*named, *nodes)]
    return [*(host for host in named if host not in nodes), *former[: len({*named} & {*nodes})]]


def _candidates(fleet: Fleet, job: Job) -> list[str]:
    if fleet.connection.is_local:
        return list(fleet.inventory.hosts)
    spares = named_in(fleet, job, "spares")
    if job.settings.hosts:
        return sorted(named_in(fleet, job, "hosts"), key=spares.__contains__)
    return [host for host in fleet.inventory.hosts if host not in spares]


def named_in(fleet: Fleet, job: Job, key: Literal["hosts", "spares"]) -> list[str]:
    inventory, named = fleet.inventory, []
    for name in [] if fleet.connection.is_local else getattr(job.settings, key):
        if name not in inventory.hosts and name not in inventory.groups:
            remedy = did_you_mean(name, [*inventory.hosts, *inventory.groups])
            raise InputError(
                f"{job.path}: {key}: {name!r} is not among the hosts and groups being prepared", remedy
            )
        named += [host for host in inventory.groups.get(name, [name]) if host in inventory.hosts]
    return list(dict.fromkeys(named))


def require_enough_nodes(fleet: Fleet, job: Job) -> None:
    candidates = {*_candidates(fleet, job), *named_in(fleet, job, "spares")}
    if len(candidates) < job.settings.nodes:
        problem = (
            f"the job needs {counted(job.settings.nodes, 'node')}, and has {len(candidates)} to choose from"
        )
        raise InputError(f"{job.path}: {problem}", "Lower `nodes`, or add hosts to the inventory.")
