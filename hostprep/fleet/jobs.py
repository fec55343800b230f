"""The job commands, across an inventory."""

from collections.abc import Iterator, Sequence
from time import sleep

from hostprep.config.job import Job
from hostprep.config.textfile import did_you_mean
from hostprep.errors import InputError
from hostprep.fleet.converge import Convergence
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.placement import deployment_of, nodes_of
from hostprep.fleet.reports import Report
from hostprep.jobs.environment import require_secrets
from hostprep.node.jobs import Status
from hostprep.node.probe.records import jobs
from hostprep.node.wording import some_of
from hostprep.topics.job import Command

_FOLLOW_INTERVAL = 2.0

# host -> job -> status
Statuses = dict[str, dict[str, Status]]


def start(fleet: Fleet, job: Job, command: Command) -> tuple[list[Report], Statuses]:
    name, deployment = job.settings.name, deployment_of(fleet, job, command)
    work = Convergence(fleet, [], [deployment])
    work.look()
    nodes = nodes_of(fleet, deployment)
    if not fleet.connection.is_local:
        if outside := [node for node in nodes if node not in fleet.selected]:
            remedy = "--limit does not move a job. Leave it out, or name the job's `hosts:` in its file."
            raise InputError(f"job {name} runs on {some_of(outside)}, which --limit leaves out", remedy)
        work.narrow_to(nodes)

    running = [host for host, found in _installed(fleet, name).items() if found[name]["state"] == "running"]
    can_go_on = all(report.status not in ("failed", "unreachable") for report in work.reports.values())
    if command == "restart" and running and can_go_on:
        require_secrets(job)
        fleet.ask({host: {"action": "stop", "job": name} for host in running}, "Saving and stopping")
        work.look()
    work.require_secrets()
    work.apply()
    return list(work.reports.values()), _installed(fleet, name)


def _installed(fleet: Fleet, name: str) -> Statuses:
    answered = {host: fleet.snapshots[host][jobs] for host in fleet.selected if host in fleet.snapshots}
    return {host: {name: found[name]} for host, found in answered.items() if name in found}


def statuses(fleet: Fleet, name: str | None) -> Statuses:
    everywhere: Statuses = fleet.ask(
        {host: {"action": "status", "job": None} for host in fleet.selected}, "Looking"
    )
    if name is None:
        return everywhere
    found = {host: {name: installed[name]} for host, installed in everywhere.items() if name in installed}
    if not found and not fleet.failures:
        known = sorted({job for installed in everywhere.values() for job in installed})
        remedy = f"The jobs there are {some_of(known)}." if known else "Start one with `hostprep job start`."
        raise InputError(
            f"there is no job {name!r} on {some_of(fleet.selected)}", did_you_mean(name, known) or remedy
        )
    return found


def split_jobs(statuses: Statuses) -> dict[str, str]:
    """Jobs that run on some of their nodes while another has given up or been stopped, each in words."""
    split = {}
    for name in {name for installed in statuses.values() for name in installed}:
        found = {host: installed[name] for host, installed in statuses.items() if name in installed}
        waiting = [host for host, job in found.items() if job["state"] == "running"]
        peers = {peer for host in waiting for peer in found[host]["hosts"]}
        if down := [
            host for host, job in found.items() if host in peers and job["state"] in ("stopped", "failed")
        ]:
            split[name] = f"job {name} waits on {some_of(waiting)} for {some_of(down)}, where it does not run"
    return split


def stop(fleet: Fleet, name: str, remove: bool = False) -> Statuses:
    request = {"action": "remove" if remove else "stop", "job": name}
    return fleet.ask(dict.fromkeys(statuses(fleet, name), request), "Saving and stopping")


def log_lines(
    fleet: Fleet, name: str, hosts: Sequence[str], lines: int, follow: bool
) -> Iterator[tuple[str, str]]:
    cursors: dict[str, str | None] = dict.fromkeys(hosts)
    while cursors:
        requests = {
            host: {"action": "logs", "job": name, "lines": lines, "cursor": at}
            for host, at in cursors.items()
        }
        replies = {host: reply[name] for host, reply in fleet.ask(requests, None).items() if reply}
        for host, reply in replies.items():
            yield from ((host, line) for line in reply["lines"])
        if not follow:
            return
        cursors = {host: reply["cursor"] for host, reply in replies.items()}
        sleep(_FOLLOW_INTERVAL)
