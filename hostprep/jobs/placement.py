"""A deployment as its hosts' answers complete it: its places, its pool, and what holds it back."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hostprep.bundle import node_program
from hostprep.errors import HostprepError
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory_files import files_of
from hostprep.jobs.file.schema import Job
from hostprep.jobs.fitting import settle
from hostprep.jobs.folder import pack
from hostprep.jobs.gpus import NodeGpus
from hostprep.jobs.launch.recipe import check_rows, refuse_urls
from hostprep.jobs.lineup import named_in, nodes_of, require_enough_nodes, spares_in
from hostprep.jobs.location import JobLocation
from hostprep.jobs.pool import pool_of
from hostprep.jobs.queueing import by_preference, turn_of
from hostprep.jobs.shared_output import is_shared_at_first, other_writers, with_shared_folder
from hostprep.jobs.targets.systemd.coverage import coverage, why_unlike
from hostprep.jobs.targets.systemd.deployment import STARTS_FROM, Command, Deployment
from hostprep.jobs.targets.systemd.starting import job_part
from hostprep.jobs.targets.systemd.volumes import missing_volumes
from hostprep.node.probe.records import environment_locks
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus, Place
from hostprep.protocol.snapshot import Snapshot
from hostprep.provision.host import Host, Part, hosts_of
from hostprep.provision.resources import Note
from hostprep.wording import some_of

IF_SILENT = "Try again once it answers. If it is gone for good, take it out of the inventory."


def for_a_new_run(job: Job) -> str:
    return f"{job.overrides.command_line('restart', '--from-step 0')} begins a new run."


def deployment_of(
    fleet: Fleet, job: Job, command: Command, asked: Start | None = None, is_to_queue: bool = False
) -> Deployment:
    require_enough_nodes(fleet, job)
    refuse_urls(job)
    check_rows(job, is_here=False)
    connection = fleet.connection
    # Inventories and the files that flags name hold keys and passwords.
    named = [Path(option.partition("=")[2].rpartition("@")[2]) for option in connection.options]
    private = [*files_of(connection.inventories), *filter(_is_file, named)]
    token = replace(asked or Start(), id=fleet.invocation.id).token
    return Deployment(job, pack(job, private), node_program(), command, token, is_to_queue=is_to_queue)


def among_others(fleet: Fleet, deployment: Deployment) -> Deployment:
    if deployment.preferred is not None:
        return deployment
    spares = [] if deployment.chosen else named_in(fleet, deployment.job, "spares")
    placed = replace(deployment, preferred=by_preference(fleet, deployment, spares))
    position, keeps_turn = turn_of(fleet, placed, nodes_of(fleet, placed))
    return replace(placed, position=position, keeps_turn=keeps_turn)


def _is_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file()
    return False


def job_parts(fleet: Fleet, deployments: Iterable[Deployment]) -> list[Part]:
    parts = []
    for deployment in deployments:
        nodes, found = nodes_of(fleet, deployment), JobLocation.seen_by(fleet, deployment.name)
        settled = _settled(fleet, with_places(fleet, deployment), nodes)
        hosts = _answered(fleet, nodes)
        pool = pool_of(
            fleet, settled, nodes, spares_in(fleet, deployment), _left_as_they_are(deployment, found)
        )
        settled, spares = replace(settled, pool=pool), _answered(fleet, list(pool.spares))
        complete = replace(
            settled,
            locks=_locks(fleet, [*nodes, *found.hosts]),
            unlike={each.name: why for each in spares if hosts and (why := _unlike(each, hosts[0], settled))},
            remarks=[
                *settled.remarks,
                *_out_of_reach(fleet, deployment, nodes, found),
                *other_writers(fleet, settled, hosts),
                *_of_spares(fleet, settled, nodes, [*hosts, *spares]),
            ],
            unready={host.name: _volumes_missed_by_others(host, settled) for host in hosts},
            key_holder=_key_holder(deployment, nodes, found),
            held=_why_held(deployment, nodes, found),
        )
        parts.append(job_part(complete, nodes, list(_running_elsewhere(complete, nodes, found))))
    return parts


def _unlike(spare: Host, node: Host, deployment: Deployment) -> str | None:
    with suppress(HostprepError):  # their own plans tell of that
        return why_unlike(spare, node, deployment)
    return None


def _of_spares(fleet: Fleet, deployment: Deployment, nodes: list[str], hosts: list[Host]) -> Iterator[Note]:
    with suppress(HostprepError):
        yield from coverage(deployment, nodes, hosts)
    at_hand = {host.name for host in hosts} & {*fleet.selected}
    if absent := [host for host in deployment.pool.spares if host not in at_hand]:
        reason = f"it starts without the spare {some_of(absent)}, which is out of reach"
        remedy = f"{deployment.job.overrides.command_line('start')} adds that later, while the job runs on."
        yield Note("warning", deployment.subject, reason, remedy)
    if deployment.job.settings.spares and not (deployment.pool.spares or fleet.connection.is_local):
        reason = "it has no spare: the hosts in `spares` have a rank, have been replaced, or never answered"
        yield Note("warning", deployment.subject, reason, "Name another there, and restart the job.")


def _answered(fleet: Fleet, nodes: list[str]) -> list[Host]:
    return [host for host in hosts_of(fleet).values() if host.name in nodes]


def _volumes_missed_by_others(host: Host, deployment: Deployment) -> list[Note]:
    with suppress(HostprepError):  # its own plan tells of that
        return list(missing_volumes(host, deployment, is_for_others=True))
    return []


def with_places(fleet: Fleet, deployment: Deployment) -> Deployment:
    """Each node keeps the job's place as it has it, and one that joins gets that of the others."""
    found, nodes = JobLocation.seen_by(fleet, deployment.name), nodes_of(fleet, deployment)
    # With --local, the host goes by the name that an inventory once gave it.
    listed_as = dict.fromkeys(nodes, fleet.selected[0]) if fleet.connection.is_local else {}

    hosts, nodes = _answered(fleet, nodes), [*nodes, *spares_in(fleet, deployment)]
    deployment = with_shared_folder(fleet, deployment, hosts)

    def configured(host: str, is_shared: bool = False) -> Place:
        return deployment.new_place(fleet.inventory.hosts[listed_as.get(host, host)].config, is_shared)

    kept: dict[str, Place] = {}
    for record in found.members or found.records.values():
        if record.place is None:
            continue
        place = kept[record.host] = record.place.copy()
        user, snapshot = (
            configured(record.host)["user"],
            fleet.snapshots[listed_as.get(record.host, record.host)],
        )
        # The way to change a job's user is to remove the job and chown its folders.
        if record.status is None and _is_free_for(user, place["workdir"], snapshot):
            place["user"] = user
    if not kept:
        is_shared = is_shared_at_first(deployment, hosts)
        return replace(deployment, places={host: configured(host, is_shared) for host in nodes})
    first = next(iter(kept))

    def joining(host: str) -> Place:
        # Where the configuration still agrees with the job, the inventory may give each host its own folders.
        agreeing = (is_shared for is_shared in (False, True) if kept[first] == configured(first, is_shared))
        return next((configured(host, is_shared) for is_shared in agreeing), kept[first])

    return replace(deployment, places={host: kept.get(host) or joining(host) for host in nodes})


def _is_free_for(user: str, folder: str, snapshot: Snapshot) -> bool:
    with suppress(HostprepError):
        now = snapshot.state("directory", folder)
        return now is None or now["owner"] == user
    return False


def _settled(fleet: Fleet, deployment: Deployment, nodes: list[str]) -> Deployment:
    """Once for all its nodes, which must agree."""
    job, subject, seen = deployment.job, deployment.subject, _answered(fleet, nodes)
    if not seen:
        return deployment

    def read(path: str) -> str | None:
        found = seen[0].snapshot.state("file", path)
        return str(found["content"]) if found else None

    def node(host: Host) -> NodeGpus:
        return NodeGpus.of(
            host.snapshot, (host.config.training.env | job.variables).get("CUDA_VISIBLE_DEVICES")
        )

    try:
        output_dir, start = deployment.layout_on(seen[0]).output_dir, Start.of(deployment.token)
        settled = settle(job, map(node, seen), read, output_dir, start)
    except HostprepError as error:
        return replace(deployment, remarks=[Note("error", subject, error.message, error.remedy)])
    remarks = [Note("warning", subject, warning) for warning in settled.warnings]
    if settled.choice:
        remarks.append(Note("chosen", subject, settled.choice))
    return replace(deployment, job=settled.job, remarks=remarks)


def _locks(fleet: Fleet, nodes: list[str]) -> dict[str, str]:
    locks: dict[str, str] = {}
    for name in reversed(nodes):
        with suppress(HostprepError, KeyError):
            locks |= fleet.snapshots[name][environment_locks]
    return locks


def _out_of_reach(
    fleet: Fleet, deployment: Deployment, nodes: list[str], found: JobLocation
) -> Iterator[Note]:
    """Hosts that a start would have to stop the job on, or start it on, and cannot."""
    subject = deployment.subject
    if fleet.connection.is_local:
        if others := [host for host in found.hosts if host not in nodes]:
            reason = f"it was last started on {some_of(others)}, and may be running there"
            yield Note("error", subject, reason, "Run this with -i and the inventory.")
        return
    if silent := [host for host in found.may_run_on if host not in deployment.leaving]:
        command = (
            f"`hostprep job replace {deployment.name} {','.join(silent)}` gives its rank to another host"
        )
        has_others = any(record.status for record in found.records.values())
        remedy = f"Try again once it answers. If it is gone for good, {command}." if has_others else IF_SILENT
        yield Note("error", subject, f"{some_of(silent)} did not answer, and may be running it", remedy)
    absent = [name for name in nodes if name not in fleet.selected or name in fleet.failures]
    if len(nodes) > 1 and set(absent) - set(silent):
        remedy = "Run this for all its nodes at once."
        yield Note("error", subject, f"it cannot start without {some_of(absent)}", remedy)
    has_it = (
        record.host for record in found.records.values() if record.is_active or record.host in found.hosts
    )
    if unselected := [host for host in has_it if host not in nodes and host not in fleet.selected]:
        reason = f"it would have to leave {some_of(unselected)}, which --limit leaves out"
        yield Note("error", subject, reason, "Run this without --limit.")


def _running_elsewhere(deployment: Deployment, nodes: list[str], found: JobLocation) -> Iterator[Note]:
    """A start stops the hosts that are no more than spares, and `job replace` the one that leaves."""
    own = {*nodes, *deployment.pool.spares, *found.spares, *deployment.leaving}
    if elsewhere := [host for host, record in found.records.items() if record.is_active and host not in own]:
        reason = f"it is still running on {some_of(elsewhere)}"
        yield Note("error", deployment.subject, reason, "`hostprep job stop` it first.")


def _left_as_they_are(deployment: Deployment, found: JobLocation) -> dict[str, JobStatus]:
    """The job's nodes that an earlier command started, and that this one does not start anew."""
    installed = {record.host: record.status for record in found.members if record.status}
    return {
        host: job
        for host, job in installed.items()
        if job["start_token"] != deployment.token
        and (
            job["state"] not in STARTS_FROM[deployment.command]
            or (job["is_paused"] and deployment.command == "apply")
        )
    }


def _key_holder(deployment: Deployment, nodes: list[str], found: JobLocation) -> str | None:
    staying = _left_as_they_are(deployment, found)
    return next((host for host in nodes if host in staying and staying[host].get("has_peer_key")), None)


def _why_held(deployment: Deployment, nodes: list[str], found: JobLocation) -> Note | None:
    """A node that lacks the job must not take that to mean that the job has never run."""
    subject, staying = deployment.subject, _left_as_they_are(deployment, found)
    earlier = (r for r in found.members if r.status is None or r.host in staying)
    if deployment.command != "restart" and (finished := [r for r in earlier if r.has_finished]):
        reason = f"it has finished on {some_of([record.host for record in finished])}"
        reason += "" if finished[0].status else ", and was removed"
        return Note("held", subject, reason, for_a_new_run(deployment.job))
    can_be_joined = all(
        job["hosts"] == nodes and job.get("has_peer_key") and (job["state"] in ACTIVE or job["is_paused"])
        for job in staying.values()
    )
    if deployment.command == "apply" and not can_be_joined:
        reason = f"it was started on {some_of(found.hosts)}, and apply never restarts a job"
        return Note("held", subject, reason, f"`hostprep job start JOBFILE` starts it on {some_of(nodes)}.")
    return None
