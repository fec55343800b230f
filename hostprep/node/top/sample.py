"""One look at the GPUs and the jobs."""

from typing import Any, cast

from hostprep.errors import HostprepError
from hostprep.node.jobs.watch import watched_statuses
from hostprep.node.probe import nvml
from hostprep.node.system.machine import Machine, describe
from hostprep.node.top.gpus import gpu_samples
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.top import GpuSample, JobSample, Sample

# While it is followed, the jobs are shown on time whatever the driver does.
_PATIENCE_SECONDS = 1.5


def sample(machine: Machine, is_followed: bool) -> Sample:
    gpus, problems = gpu_samples(machine, _PATIENCE_SECONDS if is_followed else nvml.DEADLINE)
    jobs: dict[str, JobStatus] = {}
    try:
        jobs = watched_statuses(machine)
    except (HostprepError, OSError) as error:
        problems.append(f"the jobs cannot be read: {describe(error)}")
    for gpu in gpus:
        gpu["owner"] = _owner(gpu, jobs)
    return Sample(gpus=gpus, jobs=[_brief(name, job) for name, job in jobs.items()], problems=problems)


def _owner(gpu: GpuSample, jobs: dict[str, JobStatus]) -> str | None:
    """Whoever has a process on it, and the job that holds it, which may have none there yet."""
    processes = sorted(gpu["processes"] or (), key=lambda process: -(process["memory"] or 0))
    named = [it["job"] or f"{it['user']}:{it['name']}" for it in processes if it["job"] or it["user"]]
    holders = [
        name
        for name, job in jobs.items()
        if job["state"] in ("running", "waiting")
        and not (job["is_queued"] or job["is_spare"])
        and f"GPU {gpu['index']}" in job["needs"]
    ]
    owners = [*holders, *named] or [f"pid {process['pid']}" for process in processes]
    return ", ".join(dict.fromkeys(owners)) or None


def _brief(name: str, job: JobStatus) -> JobSample:
    fields: dict[str, Any] = {"name": name, **job}
    return cast(JobSample, {field: fields[field] for field in JobSample.__annotations__})
