"""doctor's findings, for an inventory or for this machine alone."""

import shlex
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from hostprep.checks import run_checks
from hostprep.checks.findings import Findings, Status, Verdict
from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.config.validation import validate
from hostprep.errors import HostprepError
from hostprep.fleet.bundle import node_program
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory import Inventory, Target
from hostprep.fleet.job_groups import jobs_on
from hostprep.fleet.jobs import split_jobs
from hostprep.fleet.saved import save_snapshots
from hostprep.node import applied, paths
from hostprep.node.machine import Machine
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.snapshot import Request
from hostprep.topics.cluster import remembered_cluster
from hostprep.topics.drift import drift
from hostprep.topics.host import Host, Part
from hostprep.topics.job import Deployment, job_part
from hostprep.topics.planner import request_for


def _request(settings: Settings, parts: Sequence[Part], is_saved: bool) -> Callable[[HostConfig], Request]:
    """A saved snapshot also has what a plan would want to know of the jobs."""
    jobs = settings.jobs() if is_saved else []
    deployments = [Deployment(job, b"", node_program(), "apply", "") for job in jobs]
    return lambda config: request_for(config, [*parts, *(job_part(job, [], []) for job in deployments)])


def examine_fleet(fleet: Fleet, parts: Sequence[Part], save_to: Path | None) -> dict[str, Findings]:
    fleet.probe(fleet.with_peers, _request(fleet.settings, parts, bool(save_to)))
    if save_to:
        save_snapshots(save_to, fleet.inventory, fleet.snapshots, is_local=False)
    hosts, findings = fleet.hosts(only_looking=True), {}
    flags = [word for source in fleet.connection.inventories for word in ("-i", source)]
    mend = _apply_command(flags, fleet.settings)
    for name in fleet.selected:
        if failure := fleet.failures.get(name):
            status: Status = "unknown" if failure.unreachable else "fail"
            verdict = Verdict(status, "the host could not be looked at", [failure.message], failure.remedy)
            findings[name] = {"host.access": verdict}
        else:
            findings[name] = run_checks(hosts[name].snapshot) | drift(hosts[name], parts, mend)
    statuses = {name: jobs_on(host.snapshot) for name, host in hosts.items()}
    for job, problem in split_jobs(statuses).items():
        for name in (name for name in statuses if job in statuses[name]):
            findings[name]["jobs.together"] = Verdict(
                "fail", "a job lacks a node", [problem], "hostprep job start JOBFILE"
            )
    return findings


def examine_this_machine(
    settings: Settings, parts: Sequence[Part], machine: Machine, save_to: Path | None
) -> dict[str, Findings]:
    """Needs neither root nor Ansible. Without a hostprep.yaml, it expects what was last applied here."""
    config: HostConfig = settings.config
    try:
        last = applied.load(machine)
    except (HostprepError, OSError):
        last = None  # the snapshot will have the reason, and the findings will give it
    mend = _apply_command(["--local"], settings)
    if last and settings.path is None:
        config = validate(HostConfig, last["config"], lambda _: paths.APPLIED)
        mend = "hostprep apply, as it was last run" if last["config"] or last["controllers"] else mend
    snapshot = take_snapshot(machine, _request(settings, parts, bool(save_to))(config))
    if save_to:
        alone = Inventory({"localhost": Target(config, {}, True, False)}, ["localhost"], {})
        save_snapshots(save_to, alone, {"localhost": snapshot}, is_local=True)
    name, cluster = remembered_cluster(socket.gethostname(), snapshot)
    host = Host(name, config, snapshot, cluster, is_local=True, only_looking=True)
    return {socket.gethostname(): run_checks(snapshot) | drift(host, parts, mend)}


def _apply_command(flags: list[str], settings: Settings) -> str:
    return shlex.join(
        ["hostprep", "apply", *flags, *(["--config", str(settings.path)] if settings.is_named else [])]
    )
