"""The job commands, across an inventory."""

from collections.abc import Iterator, Sequence

from hostprep.config.textfile import did_you_mean
from hostprep.errors import InputError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.convergence import JobConvergence
from hostprep.jobs.environment import require_runtime, require_secrets
from hostprep.jobs.file.schema import Job
from hostprep.jobs.location import JobLocation
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.placement import deployment_of, nodes_of
from hostprep.jobs.targets.systemd.deployment import Command, NodeLayout
from hostprep.node.jobs.outputs import Checkpoint
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.requests import JobRequest, LogRequest
from hostprep.provision.busy_hosts import wait_for_busy_hosts
from hostprep.provision.reports import HostReport
from hostprep.wording import some_of

# host -> job -> status
Statuses = dict[str, dict[str, JobStatus]]


def start(fleet: Fleet, job: Job, command: Command, asked: Start) -> tuple[list[HostReport], Statuses]:
    from_step, force = asked.from_step, asked.force
    require_runtime(job, from_step)
    name, deployment = job.settings.name, deployment_of(fleet, job, command, asked)
    work = JobConvergence(fleet, [], [deployment])
    work.look()
    wait_for_busy_hosts(fleet, work.reports, work.look)
    nodes = nodes_of(fleet, deployment)
    if not fleet.connection.is_local:
        if outside := [node for node in nodes if node not in fleet.selected]:
            remedy = "--limit does not move a job. Leave it out, or name the job's `hosts:` in its file."
            raise InputError(f"job {name} runs on {some_of(outside)}, which --limit leaves out", remedy)
        work.narrow_to(nodes)

    installed = {host: found[name] for host, found in _installed(fleet, name).items()}
    can_go_on = all(report.status not in ("failed", "unreachable") for report in work.reports.values())
    if command == "restart" and from_step != 0:
        _require_unfinished(job, installed, asked)
    if from_step and can_go_on:
        _require_step(fleet, job, [host for host in nodes if host in installed], from_step)
    if can_go_on and (to_stop := _in_the_way(installed, nodes, command, force)):
        require_secrets(job)
        fleet.ask({host: {"action": "stop", "job": name} for host in to_stop}, "Saving and stopping")
        work.look()
    found = JobLocation.seen_by(fleet, name)
    # Before the start, so that a node which the job takes back does not count as having run it.
    if can_go_on and (leftovers := [record.host for record in found.leftovers if not record.is_active]):
        work.take_off(name, leftovers, found.hosts, found.deployed_by)
        work.look()
    work.require_secrets()
    work.apply()
    return list(work.reports.values()), without_leftovers(_installed(fleet, name), but_busy=True)


def _in_the_way(
    installed: dict[str, JobStatus], nodes: list[str], command: Command, force: bool
) -> list[str]:
    """Where it has to be stopped first. Nodes that lack a peer get the same deployment as that one."""
    active = [host for host, job in installed.items() if job["state"] in ACTIVE]
    if command == "restart" or not set(nodes) <= set(active):
        return active
    # Ranks that wait for disk space or a volume hold steps that are not saved.
    causes = {job["cause"] for job in installed.values() if job["state"] == "waiting"}
    return active if force and causes - {"disk-full"} and "volume" not in causes else []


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
    found = checkpoints(fleet, job.settings.name, hosts)
    usable = (each for listed in found.values() for each in listed if each["state"] in ("sealed", "unsealed"))
    steps = sorted({each["step"] for each in usable})
    if hosts and step not in steps and not job.settings.checkpoints.copy_to:
        remedy = f"Its steps are {', '.join(map(str, steps))}." if steps else "0 begins again."
        raise InputError(f"--from-step: job {job.settings.name} has no checkpoint of step {step}", remedy)


def checkpoints(fleet: Fleet, name: str, hosts: Sequence[str]) -> dict[str, list[Checkpoint]]:
    replies = fleet.look({host: {"action": "checkpoints", "job": name} for host in hosts})
    return {host: reply[name] for host, reply in replies.items() if reply}


def _installed(fleet: Fleet, name: str) -> Statuses:
    answered = {host: jobs_on(fleet.snapshots[host]) for host in fleet.selected if host in fleet.snapshots}
    return {host: {name: found[name]} for host, found in answered.items() if name in found}


def statuses(fleet: Fleet, name: str | None, is_quiet: bool = False, but_busy: bool = False) -> Statuses:
    """Of the hosts that each job was last deployed to. `but_busy` adds dropped ones that still run it."""
    found = without_leftovers(_all_statuses(fleet, name, is_quiet), but_busy)
    return {host: installed for host, installed in found.items() if installed or name is None}


def without_leftovers(statuses: Statuses, but_busy: bool) -> Statuses:
    left = {
        (record.host, name)
        for name in _names(statuses)
        for record in JobLocation.among(statuses, name).leftovers
        if not (but_busy and record.is_active)
    }
    return {
        host: {name: job for name, job in installed.items() if (host, name) not in left}
        for host, installed in statuses.items()
    }


def busy_leftovers(statuses: Statuses) -> Iterator[str]:
    """In words. A node that was replaced while it was down goes on with the job when it boots."""
    for name in _names(statuses):
        if hosts := [
            record.host for record in JobLocation.among(statuses, name).leftovers if record.is_active
        ]:
            command = f"hostprep job remove {name} --limit {','.join(hosts)}"
            yield f"An earlier start of job {name} still runs on {some_of(hosts)}. `{command}` ends it."


def _names(statuses: Statuses) -> list[str]:
    return sorted({name for installed in statuses.values() for name in installed})


def _all_statuses(fleet: Fleet, name: str | None, is_quiet: bool = False) -> Statuses:
    requests = dict.fromkeys(fleet.selected, JobRequest(action="status", job=None))
    everywhere: Statuses = fleet.ask(requests, None) if is_quiet else fleet.look(requests)
    if name is None:
        return everywhere
    found = {host: {name: installed[name]} for host, installed in everywhere.items() if name in installed}
    if not found and not fleet.failures:
        known = _names(everywhere)
        remedy = f"The jobs there are {some_of(known)}." if known else "Start one with `hostprep job start`."
        raise InputError(
            f"there is no job {name!r} on {some_of(fleet.selected)}", did_you_mean(name, known) or remedy
        )
    return found


def busy_hosts(statuses: Statuses) -> set[str]:
    return {host for host, found in statuses.items() if any(job["state"] in ACTIVE for job in found.values())}


def split_jobs(statuses: Statuses) -> dict[str, str]:
    """Jobs that run on some of their nodes while another has given up or been stopped, each in words."""
    split, statuses = {}, without_leftovers(statuses, but_busy=False)
    for name in _names(statuses):
        found = {host: installed[name] for host, installed in statuses.items() if name in installed}
        waiting = [host for host, job in found.items() if job["state"] in ACTIVE]
        peers = {peer for host in waiting for peer in found[host]["hosts"]}
        # Nodes finish a moment apart, while the last of them still shows as running.
        ended = ["stopped", "failed"]
        if any(found[host]["state"] == "waiting" for host in waiting):
            ended.append("finished")
        if down := [host for host, job in found.items() if host in peers and job["state"] in ended]:
            split[name] = f"job {name} waits on {some_of(waiting)} for {some_of(down)}, where it does not run"
    return split


def stop(fleet: Fleet, name: str, remove: bool = False) -> Statuses:
    request = JobRequest(action="remove" if remove else "stop", job=name)
    hosts = _all_statuses(fleet, name) if remove else statuses(fleet, name, but_busy=True)
    return fleet.ask(dict.fromkeys(hosts, request), "Saving and stopping")


def log_lines(
    fleet: Fleet, name: str, hosts: Sequence[str], lines: int, follow: bool
) -> Iterator[tuple[str, str]]:
    request = LogRequest(action="logs", job=name, lines=lines, cursor=None)
    for outcome in fleet.transport.stream(dict.fromkeys(hosts, request)):
        for host, reply in outcome.replies.items():
            yield from ((host, line) for log in reply.values() for line in log["lines"])
        if not follow:
            fleet.note(outcome)
            return
