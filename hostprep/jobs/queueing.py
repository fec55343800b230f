"""Among other jobs: which nodes a new job prefers, and its position in their queue."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from hostprep.errors import HostprepError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.launch.spec import gpus_taken
from hostprep.jobs.location import JobLocation
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.targets.systemd.deployment import Deployment, gpus_on, indices_of
from hostprep.jobs.targets.systemd.obstacles import lacks_on
from hostprep.node.probe.nvml import nvml
from hostprep.node.probe.running_work import Work
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.queue import CPUS
from hostprep.provision.host import Host, hosts_of


def _has_its_turn_or_awaits_it(job: JobStatus) -> bool:
    return job["state"] in ACTIVE or job["is_paused"] or job.get("is_held", False)


def by_preference(fleet: Fleet, deployment: Deployment, spares: Sequence[str]) -> list[str]:
    """The inventory's hosts, with those first where the fewest jobs are in this one's way.

    Only hosts like the first are moved up: a file server is free too, and would train on its CPUs.
    """
    names, hosts = [name for name in fleet.inventory.hosts if name not in spares], hosts_of(fleet)
    usual = names[: deployment.job.settings.nodes]
    if deployment.job.settings.hosts or not usual or not {*usual} <= {*fleet.selected} & hosts.keys():
        return names
    offers = {name: _offer(hosts[name], deployment) for name in fleet.selected if name in hosts}
    if any(offers[name] is None or _has_output(hosts[name], deployment) for name in usual):
        return names
    alike = [name for name in names if name in usual or offers.get(name) == offers[names[0]]]
    chosen = sorted(alike, key=lambda name: _work_in_the_way(hosts[name], deployment))[: len(usual)]
    return sorted(names, key=lambda name: name not in chosen)


def _has_output(host: Host, deployment: Deployment) -> bool:
    """It may hold checkpoints from before hostprep, which the job is to go on from."""
    with suppress(HostprepError):
        return host.snapshot.state("directory", deployment.layout_on(host).output_dir) is not None
    return True


def _offer(host: Host, deployment: Deployment) -> tuple[int, set[str | None]] | None:
    """The number and the models of the GPUs that the job would get. None if it could not start there."""
    with suppress(HostprepError):
        if not any(lacks_on(host, deployment)):
            count = len(gpus_taken(deployment.job.settings, gpus_on(host, deployment.job)))
            return count, {gpu["name"] for gpu in host.snapshot[nvml]["gpus"] if count}
    return None


def _needs(host: Host, gpus: Sequence[str]) -> set[str]:
    return {*indices_of(host, gpus)} or {CPUS}


def _own_needs(host: Host, deployment: Deployment) -> set[str]:
    return _needs(host, gpus_taken(deployment.job.settings, gpus_on(host, deployment.job)))


def _others_needs(host: Host, deployment: Deployment) -> list[set[str]]:
    others = [job for name, job in jobs_on(host.snapshot).items() if name != deployment.name]
    return [_needs(host, job["gpus"]) for job in filter(_has_its_turn_or_awaits_it, others)]


def _work_in_the_way(host: Host, deployment: Deployment) -> int:
    """All that runs on its GPUs without hostprep counts as one job."""
    own = _own_needs(host, deployment)
    jobs = sum(bool(own & needs) or own == {CPUS} for needs in _others_needs(host, deployment))
    return jobs + bool(Work.on(host.snapshot, host.config.driver.expendable).on_gpus)


def is_free(host: Host, deployment: Deployment) -> bool:
    return not _work_in_the_way(host, deployment)


def _takes_from_others(host: Host, deployment: Deployment) -> bool:
    """A job's turn holds only for what it had."""
    status = jobs_on(host.snapshot).get(deployment.name)
    had = _needs(host, status["gpus"]) if status else set()
    with suppress(HostprepError):  # its plan tells of that
        added = _own_needs(host, deployment) - had
        return any(added & needs for needs in _others_needs(host, deployment))
    return False


def turn_of(fleet: Fleet, deployment: Deployment, nodes: Iterable[str]) -> tuple[int, bool]:
    """Its position, which is the same on all its nodes, and whether that is one that it has already."""
    own = (record.status for record in JobLocation.seen_by(fleet, deployment.name).members if record.status)
    kept = next(filter(_has_its_turn_or_awaits_it, own), None)
    names = fleet.snapshots if fleet.connection.is_local else fleet.snapshots.keys() & nodes
    hosts = [host for name, host in hosts_of(fleet).items() if name in names]
    goes_back = deployment.is_to_queue and deployment.command == "restart"
    if kept and not (goes_back or any(_takes_from_others(host, deployment) for host in hosts)):
        return kept.get("queue_position", 0), True
    if not deployment.is_to_queue:
        return 0, False
    others = (job for name in names for job in jobs_on(fleet.snapshots[name]).values())
    return max((job["queue_position"] for job in others), default=0) + 1, False
