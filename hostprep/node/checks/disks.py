"""The file systems that hold data, and the disks under them."""

import re
import shlex
from dataclasses import replace

from hostprep.errors import UnsupportedError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Problem, Status, Verdict, worst_of
from hostprep.node.checks.shared import is_in_shared_folder
from hostprep.node.probe.host_health import Wear, nvme_wear
from hostprep.node.probe.records import jobs
from hostprep.node.probe.storage import Space, job_losses, lifetimes_in, mounts, space
from hostprep.node.system.deadline import NO_ANSWER
from hostprep.node.system.mounts import holding
from hostprep.protocol.snapshot import Snapshot
from hostprep.wording import counted, size_text

_GIB = 2**30
_STATUSES: tuple[Status, ...] = ("fail", "warn")
# Parallel file systems such as Lustre are made for this.
_SLOW_STORAGE = re.compile(r"nfs4?|cifs|smb3|9p|fuse\.(sshfs|s3fs|gcsfuse|rclone|mountpoint-s3|blobfuse2?)")
_HOT = 0b10  # among an NVMe controller's warnings


def free_space(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """Every file system answers, and has space and inodes left."""
    usage = {path: found for path, found in snapshot[space].items() if "error" not in found}
    silent = {path: found["error"] for path, found in snapshot[space].items() if "error" in found}
    verdict = _space_verdict(usage, policy)
    if not silent:
        return verdict
    first, evidence = next(iter(silent)), [f"{path}: {error}" for path, error in silent.items()]
    if verdict.status == "fail":
        return replace(verdict, evidence=verdict.evidence + evidence)
    if verdict.status == "warn":
        evidence += verdict.evidence
    if hung := [path for path, error in silent.items() if NO_ANSWER in error]:
        return Verdict("fail", f"{hung[0]} hangs", evidence, f"findmnt {shlex.quote(hung[0])}")
    return Verdict("unknown", f"{first} could not be measured", evidence, f"findmnt {shlex.quote(first)}")


def _space_verdict(usage: dict[str, Space], policy: CheckPolicy) -> Verdict:
    for status in _STATUSES:
        # Both must be reached: 5% of a 30 TB array is still room for many checkpoints.
        share, amount = (
            policy[f"disk.space.{status}_percent"] / 100,
            policy[f"disk.space.{status}_gib"] * _GIB,
        )
        if short := [path for path, found in usage.items() if _is_short(found, share, amount)]:
            remedy = f"find what fills it: sudo du -xh --max-depth=2 {shlex.quote(short[0])} | sort -h | tail"
            summary = f"{', '.join(short)} {'is' if len(short) == 1 else 'are'} nearly full"
            return Verdict(status, summary, [_told(path, usage[path]) for path in short], remedy)
    evidence = [_told(path, found) for path, found in usage.items()]
    return Verdict("pass", f"{counted(len(usage), 'file system')} with room", evidence)


def _is_short(found: Space, share: float, amount: float) -> bool:
    lacks_inodes = found["free_inodes"] < found["inodes"] * share / 3
    return lacks_inodes or found["free"] < min(found["size"] * share, amount)


def _told(path: str, found: Space) -> str:
    inodes = f", {found['free_inodes'] / found['inodes']:.0%} of inodes" if found["inodes"] else ""
    return f"{path}: {size_text(found['free'])} free of {size_text(found['size'])}{inodes}"


def wear(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No NVMe disk raises a warning, has media errors or nears the end of its rated life."""
    disks = snapshot[nvme_wear]
    unread = [f"{name}: {found['error']}" for name, found in disks.items() if "error" in found]
    read = {name: found for name, found in disks.items() if "error" not in found}
    if problems := [problem for name, found in read.items() if (problem := _worn(name, found, policy))]:
        return worst_of(problems, "disk", unread)
    if unread:
        return Verdict("unknown", "could not look", unread)
    most = max(found["used"] for found in read.values())
    return Verdict("pass", f"{counted(len(read), 'disk')}, at most {most}% worn")


def _worn(name: str, found: Wear, policy: CheckPolicy) -> Problem | None:
    told = f"{name}: {found['used']}% worn, {found['spare']}% spare, {found['media_errors']} media errors"
    if found["critical"]:
        told += f", warning bits {found['critical']:#x}"
    remedy = "Keep copies of the checkpoints elsewhere, and have it replaced."
    if found["critical"] & ~_HOT or found["spare"] < found["least_spare"]:
        return Problem("fail", "it warns that it is failing", told, remedy)
    if found["critical"]:
        return Problem("warn", "too hot", told, "Have its cooling looked at.")
    if found["media_errors"] or found["used"] >= policy["disk.nvme.used_percent"]:
        return Problem("warn", "worn, or with media errors", told, remedy)
    return None


def checkpoints(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No job saves only to a disk that a stop erases, or to slow storage other than `storage.shared`."""
    lifetimes = lifetimes_in(snapshot)
    losses = snapshot[job_losses] if lifetimes.found["mounts"] else {}
    if lost := [f"job {name}: {loss}" for name, loss in losses.items() if loss]:
        return Verdict("warn", "checkpoints have no copy on a disk that lasts", lost, lifetimes.job_remedy)
    folders = [at for job in snapshot[jobs].values() for at in (*job.get("folders", ()), job["output_dir"])]
    held = {
        at: holding(snapshot[mounts], at) for at in (folders if any(folders) else [policy.runs_dir]) if at
    }
    if not held:
        raise UnsupportedError("no job is installed")
    told = {at: f"{at}: {mount['fstype']}" for at, mount in held.items() if mount}
    remote = [at for at, mount in held.items() if mount and _SLOW_STORAGE.fullmatch(mount["fstype"])]
    if slow := [told[at] for at in remote if not is_in_shared_folder(snapshot, at)]:
        remedy = "Save to a local disk, and name this place in the job's checkpoints.copy_to."
        return Verdict("warn", "checkpoints go to slow network storage", slow, remedy)
    return Verdict("pass", "checkpoints do not go to slow storage", list(told.values()))
