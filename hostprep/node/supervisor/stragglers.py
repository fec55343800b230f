"""Finds a rank that the others steadily wait for.

Whole steps take equally long on all ranks, so they are compared by the share of the time that each spends on
work of its own, in which it waits for no other.
"""

import statistics

from hostprep.node.supervisor.devices import Gpu
from hostprep.node.supervisor.rank_states import RankView, are_all
from hostprep.node.top import nvidia

_LEAST_RATIO = 1.35
_LEAST_DIFFERENCE = 0.15


def slow_ranks(views: list[RankView]) -> dict[int, str]:
    """What to say of each. It has to be slower than most of the others in every window."""
    if len(views) < 2 or not are_all(views) or not all(view.work_shares for view in views):
        return {}
    found = {}
    for view in views:
        others = zip(*(other.work_shares for other in views if other is not view), strict=False)
        windows = list(zip(view.work_shares, map(statistics.median_high, others), strict=False))
        if all(own >= max(usual * _LEAST_RATIO, usual + _LEAST_DIFFERENCE) for own, usual in windows):
            own, usual = (statistics.mean(shares) for shares in zip(*windows, strict=True))
            found[view.rank] = (
                f"{view.name} is slower than the rest: its own work takes {min(own, 1):.0%} of a step, "
                f"and theirs {usual:.0%}"
            )
    return found


def throttling_text(gpu: Gpu) -> str:
    reasons = nvidia.throttling_at(gpu.address) if gpu.address else None
    if reasons is None:
        return f"whether GPU {gpu.label} is throttled is not known"
    return f"GPU {gpu.label} is " + (f"throttled ({', '.join(reasons)})" if reasons else "not throttled")
