"""`job start` and `job restart`, across an inventory."""

from collections.abc import Iterator
from contextlib import contextmanager

from hostprep.errors import InputError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.control import Statuses, checkpoints, current
from hostprep.jobs.convergence import JobConvergence
from hostprep.jobs.environment import require_runtime, require_secrets
from hostprep.jobs.file.overrides import as_flags
from hostprep.jobs.file.schema import Job
from hostprep.jobs.lineup import nodes_of, spares_in
from hostprep.jobs.location import JobLocation
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.placement import deployment_of
from hostprep.jobs.targets.systemd.deployment import STARTS_FROM, Command, Deployment, NodeLayout
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.queue import shown_state
from hostprep.protocol.requests import JobRequest
from hostprep.provision.busy_hosts import wait_for_busy_hosts
from hostprep.provision.host import hosts_of
from hostprep.provision.reports import HostReport
from hostprep.wording import some_of


def start(
    fleet: Fleet, job: Job, command: Command, asked: Start, is_to_queue: bool = False
) -> tuple[list[HostReport], Statuses]:
    require_runtime(job, asked.from_step)
    return deploy(fleet, deployment_of(fleet, job, command, asked, is_to_queue), asked)


def deploy(fleet: Fleet, deployment: Deployment, asked: Start) -> tuple[list[HostReport], Statuses]:
    job, command, name, from_step = deployment.job, deployment.command, deployment.name, asked.from_step
    work = JobConvergence(fleet, [], [deployment])
    work.look()
    wait_for_busy_hosts(fleet, work.reports, work.look)
    (deployment,) = work.deployments
    nodes = nodes_of(fleet, deployment)
    if not fleet.connection.is_local:
        if outside := [node for node in nodes if node not in fleet.selected]:
            remedy = "--limit does not move a job. Leave it out, or name the job's `hosts:` in its file."
            raise InputError(f"job {name} runs on {some_of(outside)}, which --limit leaves out", remedy)
        spares = [
            host for host in spares_in(fleet, deployment) if host in work.reports.keys() - fleet.failures
        ]
        work.narrow_to([*nodes, *spares])

    installed = {host: found[name] for host, found in _installed(fleet, name).items()}
    can_go_on = all(report.status not in ("failed", "unreachable") for report in work.reports.values())
    _require_its_flags(job, installed, command, asked)
    if command == "restart" and from_step != 0:
        _require_unfinished(job, installed, asked)
    if from_step and can_go_on:
        _require_step(fleet, job, [host for host in nodes if host in installed], from_step)
    to_stop = _in_the_way(fleet, deployment, installed, nodes, asked.force) if can_go_on else []
    if to_stop and not deployment.secrets_holder:
        require_secrets(job)
    with _stopped(fleet, name, to_stop, deployment.keeps_turn):
        if to_stop:
            work.look()
        found = JobLocation.seen_by(fleet, name)
        # Before the start, so that a node which the job takes back does not count as having run it.
        if can_go_on and (leftovers := [record.host for record in found.leftovers if not record.is_active]):
            work.take_off(name, leftovers, found.hosts, found.deployed_by)
            work.look()
        work.require_secrets()
        work.apply()
    return list(work.reports.values()), current(_installed(fleet, name), name, but_busy=True)


@contextmanager
def _stopped(fleet: Fleet, name: str, hosts: list[str], keeps_turn: bool) -> Iterator[None]:
    """The jobs that are queued behind it wait meanwhile. Its start lets go of them, and so does a failure."""
    others = (job for host in hosts for other, job in jobs_on(fleet.snapshots[host]).items() if other != name)
    holds = keeps_turn and any(job["is_queued"] for job in others)
    request = JobRequest(action="hold" if holds else "stop", job=name)
    fleet.ask(dict.fromkeys(hosts, request), "Saving and stopping")
    try:
        yield
    finally:
        states = {host: jobs_on(fleet.snapshots[host]).get(name) for host in hosts if holds}
        unstarted = [host for host, job in states.items() if job and job["state"] not in ACTIVE]
        fleet.ask(dict.fromkeys(unstarted, JobRequest(action="release", job=name)), None)


def _in_the_way(
    fleet: Fleet, deployment: Deployment, installed: dict[str, JobStatus], nodes: list[str], force: bool
) -> list[str]:
    """Where it has to be stopped first. Nodes that lack a peer get the same deployment as that one."""
    active = [host for host, job in installed.items() if job["state"] in ACTIVE]
    if deployment.command == "restart" or not set(nodes) <= set(active):
        return active
    members = [installed[host] for host in nodes]
    # Ranks that wait for disk space or a volume hold steps that are not saved.
    causes = {job["cause"] for job in members if job["state"] == "waiting"}
    if (force and causes - {"disk-full"} and "volume" not in causes) or (
        causes & {"peer", "port-in-use"} and _has_new_address(fleet, nodes, members)
    ):
        return active
    found = JobLocation.seen_by(fleet, deployment.name)
    return [host for host in active if host in found.spares and not found.is_current(host)]


def _has_new_address(fleet: Fleet, nodes: list[str], members: list[JobStatus]) -> bool:
    peers = hosts_of(fleet)[nodes[0]].cluster.peers
    known = ((host, address) for job in members for host, address in job.get("addresses", {}).items())
    return any(host in nodes and host in peers and peers[host]["address"] != at for host, at in known)


def _require_its_flags(job: Job, installed: dict[str, JobStatus], command: Command, asked: Start) -> None:
    name, overrides = job.settings.name, job.overrides
    for status in (each for each in installed.values() if not each.get("is_spare")):
        earlier = status["assignments"]
        if not asked.accept_changes:
            overrides.require_keys_of(earlier, name)
        is_left = command == "start" and status["state"] not in STARTS_FROM[command]
        # A sweep that gives two trials one name must not look as if it had started both.
        if is_left and {*earlier} != {*overrides.assignments}:
            raise InputError(
                f"job {name} is {shown_state(status)}, and was started {_with(earlier)}",
                f"Give this one another --name, or change that with {overrides.command_line('restart')}.",
            )


def _with(assignments: list[str]) -> str:
    return f"with {as_flags(assignments)}" if assignments else "without --set"


def _require_unfinished(job: Job, installed: dict[str, JobStatus], asked: Start) -> None:
    """The supervisor would refuse too, but the job would then show as failed."""
    if job.settings.resume_option or (job.settings.resume == "self" and asked.accept_changes):
        return
    for status in installed.values():
        is_moved = status["place"] and NodeLayout.of(job, status["place"]).output_dir != status["output_dir"]
        if status["state"] == "finished" and not is_moved and status["saved"] and not status["checkpoint"]:
            more = " With --accept-changes the command goes on by itself." if job.settings.resume else ""
            raise InputError(
                f"job {job.settings.name} has finished, and a restart would overwrite "
                f"{some_of(status['saved'])}",
                f"--from-step 0 begins a new run, and sets those files aside.{more}",
            )


def _require_step(fleet: Fleet, job: Job, hosts: list[str], step: int) -> None:
    """Before anything is stopped. Only the nodes can tell what a copy holds."""
    # A script's own checkpoint goes back only to a step that the first node has.
    found = checkpoints(fleet, job.settings.name, hosts[:1] if job.settings.resume_option else hosts)
    usable = (each for listed in found.values() for each in listed if each["state"] in ("sealed", "unsealed"))
    steps = sorted({each["step"] for each in usable})
    if hosts and step not in steps and not job.settings.checkpoints.copy_to:
        remedy = f"Its steps are {', '.join(map(str, steps))}." if steps else "0 begins again."
        raise InputError(f"--from-step: job {job.settings.name} has no checkpoint of step {step}", remedy)


def _installed(fleet: Fleet, name: str) -> Statuses:
    answered = {host: jobs_on(fleet.snapshots[host]) for host in fleet.selected if host in fleet.snapshots}
    return {host: {name: found[name]} for host, found in answered.items() if name in found}
