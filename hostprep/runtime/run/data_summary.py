"""Tells other data from the same data that was shuffled, split or packed afresh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

BINS = 64
SKETCH_SIZE = 32

# Of `_distance`, which is about 1 for two samples of one source, and more where rows differ in topic.
_SAME_SOURCE = 6
_SAME_TOKENS = 0.25

# "repacked" has the same tokens in other rows. "likely" is what a fresh split or shuffle would give, but so
# would another fold or another shard.
Likeness = Literal["same", "shuffled", "repacked", "likely", "other"]


@dataclass(frozen=True)
class RowsDigest:
    total: str  # the sum of the rows' hashes, which no order changes
    order: str
    sketch: str  # the smallest hashes
    head: str  # the first hashes
    counts: str  # of the values, hashed into bins
    is_tokens: bool  # whether the rows hold nothing but sequences of whole numbers


@dataclass(frozen=True)
class DataSummary:
    rows: int | None
    sample: RowsDigest | None = None  # evenly spaced rows, or a stream's first
    whole: RowsDigest | None = None  # if they are read quickly enough
    with_held_out: str | None = None  # the total of the training and the evaluation rows

    @classmethod
    def of(cls, stored: dict[str, Any]) -> DataSummary:
        digests = {name: RowsDigest(**stored[name]) for name in ("sample", "whole") if stored.get(name)}
        return cls(stored["rows"], with_held_out=stored.get("with_held_out"), **digests)

    def __str__(self) -> str:
        size = "a stream" if self.rows is None else f"{self.rows:,} rows"
        digest = self.whole or self.sample
        return f"{size} ({digest.total[:8]})" if digest else size


def likeness(old: DataSummary | None, new: DataSummary | None, is_relaunch: bool) -> Likeness:
    """In a relaunch nobody has changed the job, so a sample that is drawn afresh passes too."""
    if old is None or new is None:
        return "same"
    is_whole = bool(old.whole and new.whole)
    before, now = (old.whole, new.whole) if is_whole else (old.sample, new.sample)
    if before is None or now is None:
        return "same" if old.rows == new.rows else "other"
    if old.rows == new.rows and before.total == now.total:
        return "same" if before.order == now.order else "shuffled"
    if old.rows == new.rows and old.with_held_out and old.with_held_out == new.with_held_out:
        return "likely"

    rows, is_tokens = old.rows or 0, before.is_tokens and now.is_tokens
    # Packing leaves a remainder, which depends on the order.
    if abs(rows - (new.rows or 0)) > (1 + rows // 100 if is_tokens else 0):
        return "other"
    overlap, distance = _overlap(before, now), _distance(before, now)
    if not is_whole:
        is_reordered = overlap < 0.5 and distance < _SAME_SOURCE
        return "likely" if is_reordered else "other"
    if is_tokens and overlap < 0.5 and distance < min(_SAME_TOKENS, 0.025 + 12 / max(rows, 1)):
        return "repacked"
    # An edit leaves the other rows in their places.
    in_place = sum(one == other for one, other in zip(before.head.split(), now.head.split()))
    is_related = overlap > 0 or (is_tokens and distance < _SAME_SOURCE)
    is_redrawn = is_related and in_place < len(before.head.split()) / 2
    return "likely" if is_relaunch and is_redrawn else "other"


def _overlap(one: RowsDigest, other: RowsDigest) -> float:
    """The share of all distinct rows that both have, as MinHash estimates it."""
    first, second = set(one.sketch.split()), set(other.sketch.split())
    smallest = sorted(first | second)[:SKETCH_SIZE]
    return sum(each in first and each in second for each in smallest) / max(len(smallest), 1)


def _distance(one: RowsDigest, other: RowsDigest) -> float:
    """Chi-squared for each bin in use."""
    pairs = zip(map(int, one.counts.split()), map(int, other.counts.split()))
    terms = [(first - second) ** 2 / (first + second) for first, second in pairs if first + second]
    return sum(terms) / max(len(terms), 1)
