"""What a job's start owes to the volumes under its folders."""

from collections.abc import Iterator
from dataclasses import replace

from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.node.probe.records import jobs
from hostprep.node.probe.storage import mounts, real_path_in
from hostprep.node.system.mounts import holding
from hostprep.protocol.changes import split_key
from hostprep.protocol.job_status import JobStatus
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import Item, Note, Resource
from hostprep.provision.topics.volumes import absent_volume, missing_point


def needed_paths(host: Host, deployment: Deployment) -> list[str]:
    """Those that the supervisor waits for, too."""
    layout, training, job = deployment.layout_on(host), host.config.training, deployment.job
    env = {"HF_HOME": training.huggingface if layout.user == training.user else None}
    cache = (env | training.env | job.variables)["HF_HOME"]
    named = [*layout.folders, *layout.interpreters[-1:], cache, training.datasets, *job.settings.volumes]
    return [path for path in named if path and path.startswith("/")]


def missing_volumes(host: Host, deployment: Deployment, is_for_others: bool = False) -> Iterator[Note]:
    """`is_for_others` words it for the job's other nodes, which do not start without this one."""
    told, storage = set(), host.config.storage
    for path in needed_paths(host, deployment):
        if (point := missing_point(host, path, even_by_hand=True)) is None or point in told:
            continue
        told.add(point)
        where = f" on {host.name}" if is_for_others else ""
        reason = f"{path} belongs on {point}, where nothing is mounted{where}"
        if point not in storage.volumes:
            remedy = "Mount it, or choose another folder. `hostprep apply` mounts a volume that it has made."
            yield Note("error", deployment.subject, reason, remedy)
        elif deployment.command == "apply":
            yield Note("waiting", deployment.subject, reason, "It starts once that is mounted.")
        else:
            flag = ", with --format for empty disks" if storage.scratch else ""
            yield Note("error", deployment.subject, reason, f"Run `hostprep apply` first{flag}.")


def waits_for_volume(job: JobStatus | None) -> bool:
    return job is not None and (job["state"], job["cause"]) == ("waiting", "volume")


def lost_folders(host: Host, folders: list[Resource], workdir: str) -> Iterator[Resource]:
    """The working folder comes last, since the supervisor goes on as soon as it is there."""
    for folder in sorted(folders, key=lambda folder: folder.name == workdir):
        if not absent_volume(host, folder.name) and host.snapshot.state_of(folder.key) is None:
            yield replace(folder, why="the volume has come back without it")


def _is_on_volume(host: Host, key: str) -> bool:
    """Elsewhere, a folder may be missing because a disk that nothing declares is yet to be mounted."""
    mount = holding(host.snapshot[mounts], real_path_in(host.snapshot, split_key(key)[1]))
    return mount is not None and mount["path"] != "/"


def restoring_part(name: str) -> Part:
    """For any apply, which has no job file: the folders that the ledger has of a waiting job."""
    part = f"job.{name}"

    def wants(host: Host) -> Iterator[Item]:
        job = host.snapshot.get(jobs, {}).get(name)
        if job and job["place"] and waits_for_volume(job):
            folders = [
                Resource(*split_key(key), owned["written"], "")
                for key, owned in host.owned.items()
                if owned["part"] == part and key.startswith("directory:") and _is_on_volume(host, key)
            ]
            yield from lost_folders(host, folders, job["place"]["workdir"])

    subject = f"job {name}"
    return Part(part, lambda _: True, lambda _: (), wants, is_workload=True, is_default=True, subject=subject)
