"""Looking at jobs and stopping them, across an inventory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from hostprep.config.textfile import did_you_mean
from hostprep.errors import InputError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.location import HostRecord, JobLocation
from hostprep.protocol.assignment import SPARE, UNAWARE
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.requests import JobRequest, LogRequest
from hostprep.wording import some_of

if TYPE_CHECKING:
    from hostprep.node.jobs.outputs import Checkpoint

# host -> job -> status
Statuses = dict[str, dict[str, JobStatus]]


def checkpoints(fleet: Fleet, name: str, hosts: Sequence[str]) -> dict[str, list["Checkpoint"]]:
    replies = fleet.look({host: {"action": "checkpoints", "job": name} for host in hosts})
    return {host: reply[name] for host, reply in replies.items() if reply}


def statuses(fleet: Fleet, name: str | None, but_busy: bool = False) -> Statuses:
    """Of the hosts that each job was last deployed to. `but_busy` adds dropped ones that still run it."""
    return current(_all_statuses(fleet, name), name, but_busy)


def of_nodes(fleet: Fleet, name: str) -> Statuses:
    """Without its spares, whose folders may hold what they saved long ago."""
    found = statuses(fleet, name)
    spares = _spares(found)
    return {host: installed for host, installed in found.items() if (host, name) not in spares}


def _spares(statuses: Statuses) -> set[tuple[str, str]]:
    """Each with its job's name. One that was cut off may still take itself for a node."""
    return {(host, name) for name in _names(statuses) for host in JobLocation.among(statuses, name).spares}


def current(everywhere: Statuses, name: str | None, but_busy: bool) -> Statuses:
    found = without_leftovers(_only(everywhere, name), but_busy)
    for host, job in _spares(found):
        if job in found.get(host, ()) and JobLocation.among(found, job).is_current(host):
            found[host][job] = _as_spare(found[host][job])
    return {host: installed for host, installed in found.items() if installed or name is None}


def _as_spare(job: JobStatus) -> JobStatus:
    if job["is_spare"]:
        return job
    told = job | {"is_spare": True, "rank": None, "remedy": ""}
    return told | {"state": "waiting", "cause": SPARE, "reason": UNAWARE} if job["state"] in ACTIVE else told


def _only(everywhere: Statuses, name: str | None) -> Statuses:
    if name is None:
        return everywhere
    return {host: {name: installed[name]} for host, installed in everywhere.items() if name in installed}


def watched(fleet: Fleet, name: str | None, first: Statuses) -> Iterator[Statuses]:
    """A few times a second, until the jobs have ended. `fleet.failures` is kept current.

    A node that goes silent under a job is waited for, since it may be rebooting.
    """
    if not (busy := busy_hosts(first)):
        return
    latest, requests = dict(first), dict.fromkeys(fleet.selected, JobRequest(action="status", job=None))
    with closing(fleet.transport.stream(requests)) as outcomes:
        for outcome in outcomes:
            fleet.update(outcome)
            latest |= outcome.replies
            answering = {
                host: latest[host] for host in fleet.selected if host in latest.keys() - fleet.failures
            }
            yield (now := current(answering, name, but_busy=True))
            silent = {host for host, failure in fleet.failures.items() if not failure.refused_by}
            replaced = {host for host, _ in _spares(now)} | _taken_off(now)
            if not (busy := busy_hosts(now) | (busy & silent) - replaced):
                return


def _taken_off(statuses: Statuses) -> set[str]:
    found = (JobLocation.among(statuses, name) for name in _names(statuses))
    return {each["old"] for job in found for each in job.replacements if each["old"] not in job.hosts}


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


def outlasting(fleet: Fleet, statuses: Statuses, name: str) -> list[str]:
    """The hosts that have the job, if it has been removed from the nodes that had its ranks last."""
    has_it = [host for host, installed in statuses.items() if name in installed]
    others = [host for host in fleet.selected if host not in has_it and host not in fleet.failures]
    traces = fleet.look(dict.fromkeys(others, JobRequest(action="removed", job=name))) if others else {}
    removed = [HostRecord.of_removed(host, found[name]) for host, found in traces.items() if name in found]
    found = JobLocation([*removed, *JobLocation.among(statuses, name).records.values()])
    is_removed = bool(found.members) and not any(record.status for record in found.members)
    return has_it if is_removed else []


def removal_missed(fleet: Fleet, statuses: Statuses) -> Iterator[str]:
    """In words. It asks only about jobs that one of their own hosts lacks."""
    for name in _names(statuses):
        found = JobLocation.among(statuses, name)
        lacking = {*found.hosts, *found.spares} - {*found.records, *fleet.failures}
        if lacking & {*fleet.selected} and (hosts := outlasting(fleet, statuses, name)):
            command = f"`hostprep job remove {name}` takes it off there"
            yield f"Job {name} has been removed from its nodes, but not from {some_of(hosts)}. {command}."


def busy_leftovers(statuses: Statuses) -> Iterator[str]:
    """In words. A node that was replaced while it was down goes on with the job when it boots."""
    for name in _names(statuses):
        if hosts := [
            record.host for record in JobLocation.among(statuses, name).leftovers if record.is_active
        ]:
            command = f"hostprep job remove {name} --limit {','.join(hosts)}"
            yield f"An earlier start of job {name} still runs on {some_of(hosts)}. `{command}` ends it."
        found = JobLocation.among(statuses, name)
        idle = [host for host in found.spares if found.is_current(host) and found.records[host].is_active]
        if idle and len(found.members) == len(found.hosts) and not any(it.is_active for it in found.members):
            command = f"hostprep job stop {name}"
            yield f"Job {name} does not run, and its spare {some_of(idle)} waits on. `{command}` ends that."


def _names(statuses: Statuses) -> list[str]:
    return sorted({name for installed in statuses.values() for name in installed})


def _all_statuses(fleet: Fleet, name: str | None) -> Statuses:
    everywhere: Statuses = fleet.look(dict.fromkeys(fleet.selected, JobRequest(action="status", job=None)))
    found = _only(everywhere, name)
    if name is not None and not found and not fleet.failures:
        known = _names(everywhere)
        remedy = f"The jobs there are {some_of(known)}." if known else "Start one with `hostprep job start`."
        raise InputError(
            f"there is no job {name!r} on {some_of(fleet.selected)}", did_you_mean(name, known) or remedy
        )
    return found


def busy_hosts(statuses: Statuses) -> set[str]:
    active = {
        (host, name) for host, found in statuses.items() for name in found if found[name]["state"] in ACTIVE
    }
    return {host for host, _ in active - _spares(statuses)}


def split_jobs(statuses: Statuses) -> dict[str, str]:
    """Jobs that run on some of their nodes while another has given up or been stopped, each in words."""
    split, statuses = {}, without_leftovers(statuses, but_busy=False)
    for name in _names(statuses):
        found = {host: installed[name] for host, installed in statuses.items() if name in installed}
        found = {host: job for host, job in found.items() if (host, name) not in _spares(statuses)}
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


def may_go_on(stopped: Statuses, name: str) -> list[str]:
    """The hosts that a stop has missed, if they are enough to launch the job without the others."""
    found = JobLocation.among(stopped, name)
    missed = [host for host in (*found.hosts, *found.spares) if host not in stopped]
    return missed if found.spares and len(missed) >= len(found.hosts) > 1 else []


def log_lines(fleet: Fleet, name: str, hosts: Sequence[str], lines: int) -> dict[str, list[str]]:
    replies = fleet.ask(
        dict.fromkeys(hosts, LogRequest(action="logs", job=name, lines=lines, cursor=None)), None
    )
    return {host: reply[name]["lines"] for host, reply in replies.items() if reply}


def followed_lines(
    fleet: Fleet, name: str, hosts: Sequence[str], lines: int, on_loss: Callable[[str, HostFailure], None]
) -> Iterator[tuple[str, list[str]]]:
    """Until the job is removed. After a lost connection they go on where they ended."""
    requests = dict.fromkeys(hosts, LogRequest(action="logs", job=name, lines=lines, cursor=None))
    with closing(fleet.transport.stream(requests)) as outcomes:
        for outcome in outcomes:
            for host in outcome.failures.keys() - fleet.failures.keys():
                on_loss(host, outcome.failures[host])
            fleet.update(outcome)
            yield from ((host, reply[name]["lines"]) for host, reply in outcome.replies.items() if reply)
