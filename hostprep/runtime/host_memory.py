"""How much host memory may go into save buffers and standby ranks, which a job can do without."""

from __future__ import annotations

import contextlib
from pathlib import Path

STANDBY_BYTES = 2**30  # set aside for each process
_LEAST_RESERVE = 2 * 2**30
_RESERVED_SHARE = 0.2
# Of a control group: its limit, its use, and the line of memory.stat with the cache that it can give up.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def spare_bytes(root: Path = Path("/")) -> int:
    """What is free beyond a reserve for the job's own growth, on the node and in each control group."""
    return min(free - reserve(total) for total, free in _limits(root))


def is_short(root: Path = Path("/")) -> bool:
    """Whether half of that reserve is gone, so that they have to give their memory back."""
    return any(free < reserve(total) / 2 for total, free in _limits(root))


def reserve(total: int) -> int:
    return max(_LEAST_RESERVE, int(total * _RESERVED_SHARE))


def _limits(root: Path) -> list[tuple[int, int]]:
    """The size of each, and what is free in it."""
    try:
        kilobytes = _figures(root / "proc/meminfo")
        limits = [(kilobytes["MemTotal:"] * 1024, kilobytes["MemAvailable:"] * 1024)]
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except (KeyError, OSError):
        return [(0, 0)]
    for controllers, own in (group[1:] for group in groups if group[1] in ("", "memory")):
        limit, used, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        for group in (Path(own), *Path(own).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with contextlib.suppress(KeyError, OSError, ValueError):  # it has no limit
                total, taken = (int((folder / name).read_bytes()) for name in (limit, used))
                limits.append((total, total - taken + _figures(folder / "memory.stat")[cache]))
    return limits


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
