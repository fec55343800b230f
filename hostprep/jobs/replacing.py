"""`job replace`: a restart of the job as it was deployed, with another host at one of its ranks."""

import hashlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hostprep.bundle import node_program
from hostprep.config.textfile import did_you_mean
from hostprep.errors import HostprepError, InputError, UnreachableError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.control import Statuses
from hostprep.jobs.fetching import download
from hostprep.jobs.file.stored import restored
from hostprep.jobs.leaving import require_checkpoint
from hostprep.jobs.location import JobLocation
from hostprep.jobs.placement import with_places
from hostprep.jobs.pool import deployed_spec
from hostprep.jobs.queueing import is_free
from hostprep.jobs.start import deploy
from hostprep.jobs.targets.systemd.coverage import why_unlike
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.jobs.targets.systemd.obstacles import lacks_on
from hostprep.jobs.targets.systemd.starting import job_part
from hostprep.node.probe.records import applied
from hostprep.node.supervisor.code import unpack
from hostprep.protocol.assignment import SPARE
from hostprep.protocol.job_spec import Replacement, Start
from hostprep.protocol.paths import JobPaths
from hostprep.provision.host import Host, hosts_of
from hostprep.provision.planner import request_for
from hostprep.provision.reports import HostReport
from hostprep.wording import counted, some_of

_FROM_THE_FILE = "Take the old host out of the inventory, and run `hostprep job start JOBFILE`."


def replace_nodes(
    fleet: Fleet, name: str, old: list[str], new: list[str]
) -> tuple[list[Replacement], list[HostReport], Statuses]:
    _require_names(fleet, old, new)
    fleet.probe(fleet.inventory.hosts, lambda config: request_for(config, []))
    found = JobLocation.seen_by(fleet, name)
    _require_replaceable(fleet, found, name, old, new)
    with _as_deployed(fleet, found, name, old) as deployment:
        deployment = replace(deployment, chosen=found.hosts, chosen_spares=found.spares)
        for _ in range(2):  # only the first answers tell where the job's folders are
            deployment = with_places(fleet, deployment)
            parts = [job_part(deployment, [], [])]
            fleet.probe(hosts_of(fleet), lambda config: request_for(config, parts))  # noqa: B023
        new = new or _choose(fleet, found, deployment, len(old))
        successors = {each: host for each, host in zip(old, new, strict=True) if each != host}
        nodes = [successors.get(host, host) for host in found.hosts]
        spares = [host for host in found.spares if host not in new and host in fleet.inventory.hosts]
        made = [
            Replacement(
                time=time.time(), old=each, new=host, rank=nodes.index(host), reason="it was asked for"
            )
            for each, host in successors.items()
        ]
        deployment = replace(deployment, chosen=nodes, chosen_spares=spares, replacements=made)
        _require_fit(fleet, found, deployment, new)
        require_checkpoint(fleet, found, deployment, _model(fleet, found))
        return made, *deploy(fleet, deployment, Start())


def _require_names(fleet: Fleet, old: list[str], new: list[str]) -> None:
    if fleet.connection.is_local or {*fleet.selected} != {*fleet.inventory.hosts}:
        raise InputError("`job replace` needs the whole inventory", "Give -i, and no --limit or --local.")
    if not old or len({*old}) < len(old) or (new and len({*new}) != len(old)) or len({*new}) < len(new):
        raise InputError("OLD and NEW must name as many hosts, each once", "Write them as in: node1,node2")
    for host in (host for host in new if host not in fleet.inventory.hosts):
        remedy = did_you_mean(host, list(fleet.inventory.hosts)) or "Add it, and run `hostprep apply`."
        raise InputError(f"{host} is not in the inventory", remedy)


def _require_replaceable(fleet: Fleet, found: JobLocation, name: str, old: list[str], new: list[str]) -> None:
    if not any(record.status for record in found.records.values()):
        if found.silent:
            raise UnreachableError(f"no host that answers has job {name}", _FROM_THE_FILE)
        raise InputError(
            f"there is no job {name!r} on {some_of(fleet.selected)}", "`hostprep job status` lists them."
        )
    if any(record.has_finished for record in found.members):
        raise InputError(f"job {name} has finished", "It needs no node.")
    for host in (host for host in old if host not in found.hosts):
        last = next((each for each in reversed(found.replacements) if each["old"] == host), None)
        taken = f"{last['new']} has already taken its rank. " if last else ""
        raise InputError(f"{host} has no rank in job {name}", f"{taken}Its nodes are {some_of(found.hosts)}.")
    if taken_already := [
        host for host, each in zip(new, old, strict=False) if host in found.hosts and host != each
    ]:
        raise InputError(f"{some_of(taken_already)} already has a rank in job {name}", "Name another host.")
    silent = [host for host in found.hosts if host not in found.records and host not in hosts_of(fleet)]
    if others := [host for host in silent if host not in old]:
        command = f"hostprep job replace {name} {','.join([*old, *others])}"
        raise UnreachableError(
            f"there is no answer from {some_of(others)} either", f"Wait, or run `{command}`."
        )
    if mute := [host for host in new if host in found.silent]:
        raise UnreachableError(f"there is no answer from {some_of(mute)}", "Name another host.")
    _require_one_launch(found, silent)


def _require_one_launch(found: JobLocation, silent: list[str]) -> None:
    """The hosts that the command reaches get a new key. Those that it does not must be too few to launch."""
    views = (found.records[host] for host in found.spares if found.is_current(host))
    for spare in (record for record in views if record.is_active and silent == found.hosts):
        if spare.status and (view := spare.status["of_nodes"]) and view["heard"]:
            raise UnreachableError(
                f"the job is still at work on {some_of(view['heard'])}, which the spare {spare.host} hears",
                "Only the connection from here has failed. Restore it, or power those hosts off.",
            )
    spares = [host for host in found.spares if host in found.silent]
    if spares and len(silent) + len(spares) >= len(found.hosts) > 1:
        raise UnreachableError(
            f"{some_of([*silent, *spares])} do not answer, and together they may be running the job",
            f"Wait for one. If {some_of(spares)} is gone for good, take it out of the inventory.",
        )


@contextmanager
def _as_deployed(fleet: Fleet, found: JobLocation, name: str, old: list[str]) -> Iterator[Deployment]:
    """From one of its hosts, since the files here may have been edited, or be on another machine."""
    hosts = hosts_of(fleet)
    holders = [host for host in (*found.hosts, *found.spares) if found.is_current(host) and host in hosts]
    for holder in sorted(holders, key=lambda host: host in old):
        if (spec := deployed_spec(hosts[holder], name)) and spec.job_file:
            break
    else:
        why = "an earlier release started it" if holders else "none of its hosts that answer still has it"
        raise HostprepError(f"job {name} cannot be copied to another host, since {why}", _FROM_THE_FILE)
    with tempfile.TemporaryDirectory(prefix="hostprep-") as scratch:
        archive, folder = (
            download(fleet, holder, name, JobPaths(name).code, Path(scratch)),
            Path(scratch, name),
        )
        code = archive.read_bytes() if archive.is_file() else b""
        if hashlib.sha256(code).hexdigest() != spec.code_digest:
            raise HostprepError(
                f"the code of job {name} could not be got from {holder} as it was", _FROM_THE_FILE
            )
        folder.mkdir()
        unpack(archive, folder, Path(scratch, ".listing"))
        job, token = restored(spec.job_file, folder), Start(fleet.invocation.id).token
        yield Deployment(job, code, node_program(), "restart", token, secrets_holder=holder)


def _choose(fleet: Fleet, found: JobLocation, deployment: Deployment, count: int) -> list[str]:
    """Its ready spares, and then prepared hosts that are idle and like its nodes."""
    hosts = hosts_of(fleet)
    ready = [
        host
        for host in found.spares
        if found.is_current(host) and (job := found.records[host].status) and job["cause"] == SPARE
        if not job["reason"]
    ]
    replaced = {each["old"] for each in found.replacements}
    others = [host for name, host in hosts.items() if name not in (*found.hosts, *found.spares, *replaced)]
    idle = [host.name for host in others if _is_idle_and_alike(host, _model(fleet, found), deployment)]
    if len(chosen := [*ready, *idle][:count]) < count:
        raise InputError(
            f"job {deployment.name} needs {counted(count, 'host')}, and has {len(chosen) or 'none'} to take: "
            "a ready spare, or a prepared host that is idle and like its nodes",
            "Add one to the inventory and run `hostprep apply`, or name one as NEW.",
        )
    return chosen


def _model(fleet: Fleet, found: JobLocation) -> Host:
    hosts = hosts_of(fleet)
    return next(
        hosts[host] for host in (*found.hosts, *found.spares) if found.is_current(host) and host in hosts
    )


def _is_idle_and_alike(host: Host, node: Host, deployment: Deployment) -> bool:
    with suppress(HostprepError):
        is_usable = host.snapshot[applied] and host.has_peers and not any(lacks_on(host, deployment))
        return bool(is_usable and not why_unlike(host, node, deployment) and is_free(host, deployment))
    return False


def _require_fit(fleet: Fleet, found: JobLocation, deployment: Deployment, new: Sequence[str]) -> None:
    """Beside a node that stays, since one that goes may have lost a GPU."""
    hosts = hosts_of(fleet)
    for node in [host for host in deployment.chosen or () if host not in new and host in hosts][:1]:
        for host in new:
            if why := why_unlike(hosts[host], hosts[node], deployment):
                raise InputError(f"{host} cannot take that rank: {why}", "Name another host.")
