"""doctor's findings, for an inventory or for this machine alone."""

import shlex
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hostprep.bundle import node_program
from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.config.validation import validate
from hostprep.doctor.drift import drift
from hostprep.errors import HostprepError
from hostprep.fleet.cluster import remembered_cluster
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory import Inventory, InventoryHost
from hostprep.fleet.saved import save_snapshots
from hostprep.jobs.control import split_jobs
from hostprep.jobs.file.loading import listed_jobs
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.jobs.targets.systemd.starting import job_part
from hostprep.node.checks.findings import Findings, Verdict
from hostprep.node.checks.fleet import Member, compare
from hostprep.node.checks.registry import STATES, run_checks, silenced
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.system.machine import Machine
from hostprep.node.writer import applied
from hostprep.protocol import paths
from hostprep.protocol.requests import HostRequest
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision.host import Host, Part, hosts_of
from hostprep.provision.planner import request_for

_MOST_PEERS = 64


def _request(
    settings: Settings, parts: Sequence[Part], is_saved: bool
) -> Callable[[HostConfig], ProbeRequest]:
    """A saved snapshot also has what a plan would want to know of the jobs."""
    jobs = listed_jobs(settings) if is_saved else []
    deployments = [Deployment(job, b"", node_program(), "apply", "") for job in jobs]
    wanted = [*parts, *(job_part(job, [], []) for job in deployments)]
    return lambda config: ProbeRequest([*request_for(config, wanted).keys, *STATES], health=True)


def check_fleet(fleet: Fleet, parts: Sequence[Part], save_to: Path | None) -> dict[str, Findings]:
    fleet.probe(fleet.with_peers, _request(fleet.settings, parts, bool(save_to)))
    if save_to:
        save_snapshots(save_to, fleet.inventory, fleet.snapshots, is_local=False)
    hosts, findings = hosts_of(fleet, only_looking=True), {}
    flags = [word for source in fleet.connection.inventories for word in ("-i", source)]
    apply_command = _apply_command(flags, fleet.settings)
    for name in fleet.selected:
        if failure := fleet.failures.get(name):
            findings[name] = {"host.access": failure.as_verdict("the host could not be looked at")}
        else:
            findings[name] = _of_host(hosts[name], parts, apply_command)
    statuses = {name: jobs_on(host.snapshot) for name, host in hosts.items()}
    for job, problem in split_jobs(statuses).items():
        for name in (name for name in statuses if job in statuses[name]):
            findings[name]["jobs.together"] = Verdict(
                "fail", "a job lacks a node", [problem], "hostprep job start JOBFILE"
            )
    for name, found in compare(_members(fleet, hosts)).items():
        findings[name] |= found
    return {
        name: silenced(found, fleet.inventory.hosts[name].config.check_policy)
        for name, found in findings.items()
    }


def _of_host(host: Host, parts: Sequence[Part], apply_command: str) -> Findings:
    return run_checks(host.snapshot, host.config.check_policy) | silenced(
        drift(host, parts, apply_command), host.config.check_policy
    )


def _members(fleet: Fleet, hosts: dict[str, Host]) -> dict[str, Member]:
    """A second question, now that the peers' addresses are known."""
    if len(hosts) < 2:
        return {}
    requests = {name: HostRequest(action="reach", arguments=_to_try(hosts[name], fleet)) for name in hosts}
    replies, members = fleet.ask(requests, "Trying its peers"), {}
    for name, host in hosts.items():
        members[name] = Member(host.snapshot, host.config.check_policy)
        with suppress(HostprepError):
            members[name] = replace(members[name], interface=host.cluster.interface_of(name, host.snapshot))
        if reply := replies.get(name):
            # It began after it was asked, and ended before its answer came.
            clock = (reply["ended"] - reply["answered"], reply["began"] - reply["asked"])
            members[name] = replace(members[name], clock=clock, unreached=reply["unreached"])
    return members


def _to_try(host: Host, fleet: Fleet) -> dict[str, str]:
    """The next few in a ring, without those that did not answer hostprep either."""
    ring = [name for name in host.cluster.peers if name in fleet.snapshots]
    if host.name not in ring:
        return {}
    at = ring.index(host.name)
    return {name: host.cluster.peers[name]["address"] for name in (ring[at + 1 :] + ring[:at])[:_MOST_PEERS]}


def check_this_machine(
    settings: Settings, parts: Sequence[Part], machine: Machine, save_to: Path | None
) -> dict[str, Findings]:
    """Needs neither root nor Ansible. Without a hostprep.yaml, it expects what was last applied here."""
    config: HostConfig = settings.config
    try:
        last = applied.load_whole(machine)
    except (HostprepError, OSError):
        last = None  # the snapshot will have the reason, and the findings will give it
    apply_command = _apply_command(["--local"], settings)
    if last and settings.path is None:
        config = validate(HostConfig, last["config"], lambda _: paths.APPLIED)
        apply_command = (
            "hostprep apply, as it was last run" if last["config"] or last["controllers"] else apply_command
        )
    snapshot = take_snapshot(machine, _request(settings, parts, bool(save_to))(config))
    if save_to:
        alone = Inventory({"localhost": InventoryHost(config, {}, True, False)}, ["localhost"], {})
        save_snapshots(save_to, alone, {"localhost": snapshot}, is_local=True)
    name, cluster = remembered_cluster(socket.gethostname(), snapshot)
    host = Host(name, config, snapshot, cluster, is_local=True, only_looking=True)
    return {socket.gethostname(): _of_host(host, parts, apply_command)}


def _apply_command(flags: list[str], settings: Settings) -> str:
    return shlex.join(
        ["hostprep", "apply", *flags, *(["--config", str(settings.path)] if settings.is_named else [])]
    )
