"""Whether a run would lose its checkpoint with the nodes that `job replace` takes off it."""

from pathlib import Path

from hostprep.errors import InputError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs.location import JobLocation
from hostprep.jobs.placement import for_a_new_run
from hostprep.jobs.targets.systemd.coverage import SHARE_OR_COPY, is_sharded, is_shared
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.node.supervisor.saves import is_weights
from hostprep.protocol.checkpoint_folder import step_of
from hostprep.protocol.job_status import JobStatus
from hostprep.provision.host import Host
from hostprep.wording import some_of


def require_checkpoint(fleet: Fleet, found: JobLocation, deployment: Deployment, host: Host) -> None:
    """Before anything is stopped. `host` is any that has the job."""
    leaving = deployment.leaving
    statuses = {record.host: record.status for record in found.members if record.status}
    lost = _lost_checkpoint(found, statuses, deployment, host) or next(
        (path for path in _own_saves(fleet, statuses, deployment) if not is_shared(host, deployment, path)),
        None,
    )
    if not (leaving and lost):
        return
    remedy = f"{SHARE_OR_COPY} Then restart the job, and replace the node once that has a checkpoint."
    if not statuses.keys() >= {*leaving}:
        remedy = f"Bring it back, or take it out of the inventory; then {_way_on(statuses, deployment)}"
    raise InputError(
        f"only {some_of(leaving)} has what job {deployment.name} would go on from: {lost}", remedy
    )


def _way_on(statuses: dict[str, JobStatus], deployment: Deployment) -> str:
    has_older = any(job["checkpoint"] for job in statuses.values()) and not is_sharded(deployment.job)
    older = "`hostprep job start JOBFILE` goes on from an older checkpoint, if a node has one whole, and "
    return (older if has_older else "") + for_a_new_run(deployment.job)


def _lost_checkpoint(
    found: JobLocation, statuses: dict[str, JobStatus], deployment: Deployment, host: Host
) -> str | None:
    settings, leaving = deployment.job.settings, deployment.leaving
    spares = (found.records[name].status for name in found.spares if found.is_current(name))
    heard = [job["of_nodes"] for job in spares if job and job["of_nodes"]]
    paths = [job["checkpoint"] for job in (*statuses.values(), *heard)]
    lacking = (job for job in statuses.values() if job["first_nodes_step"])
    paths += [f"{job['folders'][-1]}/checkpoint-{job['first_nodes_step']}" for job in lacking]
    newest = max(filter(None, paths), key=_step, default=None)
    if newest is None or is_shared(host, deployment, newest):
        return None
    has_copy = any(job["copied_step"] for job in (*statuses.values(), *heard))
    will_copy = statuses.keys() >= {*leaving} and not any(job["copy_problem"] for job in statuses.values())
    if settings.checkpoints.copy_to and (has_copy or will_copy):
        return None
    staying = [job for name, job in statuses.items() if name not in leaving]
    if any(job["checkpoint"] and job["is_folder_shared"] for job in staying):
        return None
    if settings.resume_option:  # most such scripts save on the first node alone
        held = (job["checkpoint"] for job in staying if not job["first_nodes_step"])
        is_kept = any(_step(path) >= _step(newest) for path in held if path)
    else:
        is_kept = bool(staying)
    return None if is_kept and not is_sharded(deployment.job) else newest


def _step(checkpoint: str) -> int:
    return step_of(Path(checkpoint)) or 0


def _own_saves(fleet: Fleet, statuses: dict[str, JobStatus], deployment: Deployment) -> list[str]:
    """Of a command that hostprep does not resume. Its state lists them only once a launch has ended."""
    jobs = {host: job for host, job in statuses.items() if host in deployment.leaving and job["level"] != 1}
    jobs = {host: job for host, job in jobs.items() if job["level"] != 2 and job["output_dir"]}
    name = deployment.name
    listings = fleet.look(
        {
            host: {"action": "files", "job": name, "folder": str(job["output_dir"]), "only": []}
            for host, job in jobs.items()
        }
    )
    paths = [
        f"{jobs[host]['output_dir']}/{file}" for host in listings for file in listings[host][name]["files"]
    ]
    return [
        path
        for path in (*paths, *(at for job in jobs.values() for at in job["saved"]))
        if is_weights(Path(path))
    ]
