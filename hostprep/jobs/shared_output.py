"""Where the output of a job goes when the nodes share a folder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from hostprep.errors import HostprepError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.targets.systemd.deployment import Deployment, is_on_own_disk
from hostprep.node.probe.records import applied
from hostprep.node.probe.storage import folders, mounts
from hostprep.node.probe.system import system
from hostprep.protocol.job_state import ACTIVE
from hostprep.provision.host import Host
from hostprep.provision.resources import Note
from hostprep.provision.topics.shared.place import is_left_out, is_under, shared_in


def with_shared_folder(fleet: Fleet, deployment: Deployment, hosts: Sequence[Host]) -> Deployment:
    """`hosts` are those of the job's nodes that have answered. All of them must have the folder."""
    found = [_shared_on(host, has_file=fleet.settings.path is not None) for host in hosts]
    points = {point for point, _ in found}
    point = points.pop() if len(points) == 1 else None
    # Its `runs` is the training user's, and only that user is known to have the same ids everywhere.
    is_theirs = all(deployment.job.settings.user in (None, host.config.training.user) for host in hosts)
    is_free = is_theirs and not any(has_runs_dir for _, has_runs_dir in found)
    return replace(deployment, shared=point, shared_runs=f"{point}/runs" if point and is_free else None)


def _shared_on(host: Host, has_file: bool) -> tuple[str | None, bool]:
    """Its mount point, and whether training.runs_dir is set."""
    shared, has_runs_dir = shared_in(host.config), host.config.training.runs_dir is not None
    with suppress(HostprepError):
        if not (shared or has_file) and (last := host.snapshot[applied]):
            # Without a configuration, the one that the host was prepared with knows better than the defaults.
            storage = type(host.config.storage).model_validate(last["config"].get("storage", {}))
            has_runs_dir = has_runs_dir or "runs_dir" in last["config"].get("training", {})
            host = replace(host, config=host.config.model_copy(update={"storage": storage}))
            shared = shared_in(host.config)
        if shared and not is_left_out(host):
            is_absent = host.snapshot[system]["container"] and shared.mount not in host.snapshot[mounts]
            return None if is_absent else shared.mount, has_runs_dir
    return None, has_runs_dir


def is_shared_at_first(deployment: Deployment, hosts: Sequence[Host]) -> bool:
    """For a job that no host has a record of. What an earlier run has left outranks the number of nodes."""
    if deployment.shared_runs is None:
        return False
    is_here = any(_holds_data(host, f"{host.config.training.runs}/{deployment.name}") for host in hosts)
    is_there = any(_holds_data(host, f"{deployment.shared_runs}/{deployment.name}") for host in hosts)
    settings = deployment.job.settings
    return is_there if is_here != is_there else settings.nodes > 1 or bool(settings.spares)


def _holds_data(host: Host, path: str) -> bool:
    with suppress(HostprepError, KeyError):
        found = host.snapshot[folders][path]
        return not (found["empty"] or "error" in found)
    return False


def other_writers(fleet: Fleet, deployment: Deployment, hosts: Sequence[Host]) -> Iterator[Note]:
    """A node's lock on an output folder does not reach the other nodes that have that folder."""
    for host in hosts[:1]:
        output_dir, told = deployment.layout_on(host).output_dir, set[str]()
        is_shared = deployment.shared and is_under(output_dir, deployment.shared)
        for name, snapshot in fleet.snapshots.items():
            for other, job in jobs_on(snapshot).items():
                is_busy = job["state"] in ACTIVE or job["is_paused"]
                if other in (deployment.name, *told) or not is_busy or job["output_dir"] != output_dir:
                    continue
                if is_shared or not is_on_own_disk(host, output_dir):
                    told.add(other)
                    reason = f"job {other} on {name} is writing to {output_dir}"
                    yield Note("error", deployment.subject, reason, "Give it another output_dir.")
