"""Which launches led to a checkpoint, so that those of a course that the run has given up are recognised.

A node that was away while the run went back to an earlier step still holds the later ones.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from hostprep.protocol.manifest import Manifest

KEY = "launches"  # in a manifest's `progress`
_MOST_REMEMBERED = 100


class Launch(NamedTuple):
    time: int  # in milliseconds, and above that of every launch before, whatever the clocks say
    step: int  # that it went on from


def launches_of(sealed: Manifest) -> list[Launch]:
    return [Launch(*each) for each in (sealed.progress or {}).get(KEY, [])]


def latest(manifests: Iterable[Manifest]) -> list[Launch]:
    """The lineage with the last launch."""
    return max(map(launches_of, manifests), key=time_of, default=[])


def time_of(launches: list[Launch]) -> int:
    return launches[-1].time if launches else 0


def extended(launches: list[Launch], step: int) -> list[Launch]:
    now = max(time.time_ns() // 10**6, time_of(launches) + 1)
    return [*(each for each in launches if each.step < step), Launch(now, step)][-_MOST_REMEMBERED:]


def marked(sealed: Manifest, launches: list[Launch]) -> Manifest:
    return replace(sealed, progress={**sealed.progress, KEY: launches}) if sealed.progress else sealed


def abandoned(by_node: list[list[Manifest]]) -> set[str]:
    """The ids of such saves, among those of one stage."""
    launches = latest(sealed for held in by_node for sealed in held)
    # A node that took part has set those aside itself. What it holds may come from a release without lineage.
    current = {
        sealed.save_id for held in by_node if time_of(latest(held)) == time_of(launches) for sealed in held
    }
    return {
        sealed.save_id
        for held in by_node
        for sealed in held
        if any(each.time > time_of(launches_of(sealed)) and each.step < sealed.step for each in launches)
    } - current
