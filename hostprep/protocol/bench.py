"""What bench asks of a node, and what it learns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

# By name: the unit, and what it is of.
TESTS = {
    "matmul": ("TFLOPS", "Matrix products on each GPU, checked against the CPU's and against each other"),
    "memory": ("GB/s", "Copies within each GPU's memory"),
    "host_copy": ("GB/s", "Copies between the host and each GPU, in the slower direction"),
    "peer_copy": ("GB/s", "Copies from each GPU to the peer that it reaches best; every pair must work"),
    "allreduce": ("GB/s", "Bus bandwidth among the node's own GPUs"),
    "network": ("GB/s", "Bus bandwidth among its GPUs and those of one other node"),
    "disk_write": ("GB/s", "Sequential writes to the volumes for data and checkpoints"),
    "disk_read": ("GB/s", "Sequential reads from them"),
}
DISK_TESTS = ("disk_write", "disk_read")
CPU = "CPU"


@dataclass(frozen=True)
class BenchRequest:
    tests: list[str]
    seconds: float  # for each measurement
    python: str | None = None
    user: str | None = None  # to run as, if there is such a one
    env: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    expendable: list[str] = field(default_factory=list)
    # For "network": url, first_rank, world_size and this node's interface.
    meeting: dict[str, Any] | None = None


class BenchError(TypedDict):
    status: Literal["fail", "unknown", "skip"]
    summary: str
    evidence: list[str]
    remedy: str


class BenchResults(TypedDict):
    device: str | None  # the GPUs' model, or CPU
    count: int
    torch: str | None
    matrix_type: str | None
    python: str | None
    values: dict[str, dict[str, float]]  # by test, then by GPU, folder or peer
    troubles: dict[str, BenchError]  # by test


def no_results() -> BenchResults:
    return BenchResults(
        device=None, count=0, torch=None, matrix_type=None, python=None, values={}, troubles={}
    )
