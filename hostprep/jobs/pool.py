"""What a job's nodes and spares are told of each other."""

import itertools
from contextlib import suppress

from hostprep.errors import HostprepError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.file.stored import stored
from hostprep.jobs.location import JobLocation
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.targets.systemd.deployment import Deployment, Pool
from hostprep.protocol.assignment import MOST_REPLACEMENTS
from hostprep.protocol.changes import key
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.paths import JobPaths
from hostprep.provision.host import Host, hosts_of

_FIRST_PORT = 31500


def pool_of(
    fleet: Fleet, deployment: Deployment, nodes: list[str], spares: list[str], staying: dict[str, JobStatus]
) -> Pool:
    """`staying` are the nodes that this command does not start anew. Whoever joins them gets their pool."""
    found, hosts = JobLocation.seen_by(fleet, deployment.name), hosts_of(fleet)
    replacements = [*found.replacements, *deployment.replacements][-MOST_REPLACEMENTS:]
    for name in staying.keys() & hosts.keys():
        if spec := deployed_spec(hosts[name], deployment.name):
            others = [host for host in found.spares if host not in nodes]
            is_open = _is_joinable(spec, deployment, staying)
            return Pool(
                spec.deployment,
                others,
                spec.by_hand,
                spec.spares_port,
                found.replacements,
                spec.addresses,
                is_open,
            )
    statuses = (record.status for record in found.records.values() if record.status)
    addresses = {host: at for job in statuses for host, at in job.get("addresses", {}).items()}
    # The nodes could never call a spare that has no address.
    known = {*addresses, *hosts, *(name for host in list(hosts.values())[:1] for name in host.cluster.peers)}
    spares = [host for host in spares if host in known]
    # With as many spares as nodes, two halves of the pool could each launch the job.
    by_hand = sorted(spares, key=lambda host: host not in hosts)[len(nodes) - 1 :]
    port = _free_port(fleet, deployment) if spares else 0
    return Pool(fleet.invocation.id, spares, by_hand, port, replacements, addresses)


def deployed_spec(host: Host, name: str) -> JobSpec | None:
    """From root's ledger, since the job's user can change the file."""
    path = JobPaths(name).spec
    with suppress(HostprepError):
        if owned := host.owned.get(key("file", path)):
            return JobSpec.loads(owned["written"]["content"], path)
    return None


def _is_joinable(spec: JobSpec, deployment: Deployment, staying: dict[str, JobStatus]) -> bool:
    """A spare must not get other files than its nodes have."""
    is_running = all(job["state"] in ACTIVE or job["is_paused"] for job in staying.values())
    return is_running and (spec.code_digest, spec.job_file) == (
        deployment.code_digest,
        stored(deployment.job),
    )


def _free_port(fleet: Fleet, deployment: Deployment) -> int:
    """Its own, so that one host can be a spare of several jobs."""
    others = (
        job
        for each in fleet.snapshots.values()
        for name, job in jobs_on(each).items()
        if name != deployment.name
    )
    taken = {need for job in others for need in job.get("needs", ())}
    own = deployment.job.settings.ports
    return next(
        port for port in itertools.count(_FIRST_PORT) if f"port {port}" not in taken and port not in own
    )
