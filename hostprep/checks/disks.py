"""Room on the file systems that hold data."""

import shlex

from hostprep.checks.findings import Status, Verdict
from hostprep.node.probe.storage import Space, space
from hostprep.node.snapshot import Snapshot
from hostprep.node.wording import counted, size_text

_GIB = 2**30
# Both must be reached: 5% of a 30 TB array is still room for many checkpoints.
_LIMITS: tuple[tuple[Status, float, int], ...] = (("fail", 0.03, 20 * _GIB), ("warn", 0.10, 200 * _GIB))


def free_space(snapshot: Snapshot) -> Verdict:
    """Every file system answers, and has space and inodes left."""
    usage = snapshot[space]
    if silent := {path: found["error"] for path, found in usage.items() if "error" in found}:
        first = next(iter(silent))
        evidence = [f"{path}: {error}" for path, error in silent.items()]
        return Verdict("unknown", f"{first} could not be measured", evidence, f"findmnt {shlex.quote(first)}")
    for status, share, amount in _LIMITS:
        if short := [path for path, found in usage.items() if _is_short(found, share, amount)]:
            remedy = f"find what fills it: sudo du -xh --max-depth=2 {shlex.quote(short[0])} | sort -h | tail"
            summary = f"{', '.join(short)} {'is' if len(short) == 1 else 'are'} nearly full"
            return Verdict(status, summary, [_told(path, usage[path]) for path in short], remedy)
    evidence = [_told(path, found) for path, found in usage.items()]
    return Verdict("pass", f"{counted(len(usage), 'file system')} with room", evidence)


def _is_short(found: Space, share: float, amount: int) -> bool:
    return (
        found["free"] < min(found["size"] * share, amount)
        or found["free_inodes"] < found["inodes"] * share / 3
    )


def _told(path: str, found: Space) -> str:
    inodes = f", {found['free_inodes'] / found['inodes']:.0%} of inodes" if found["inodes"] else ""
    return f"{path}: {size_text(found['free'])} free of {size_text(found['size'])}{inodes}"
