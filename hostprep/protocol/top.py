"""One node at one moment, for `hostprep top`. None stands for what could not be read."""

from __future__ import annotations

from typing import TypedDict

from hostprep.protocol.assignment import SpareState
from hostprep.protocol.job_spec import Replacement

# The process that keeps NVML open, so that it is not taken for work on the GPUs.
SAMPLER_NAME = "hostprep-top"


class GpuUser(TypedDict):
    pid: int
    name: str | None
    user: str | None
    job: str | None
    memory: int | None


class GpuSample(TypedDict):
    index: int
    name: str | None
    load: int | None  # percent
    memory_used: int | None  # bytes
    memory_total: int | None
    temperature: int | None  # Celsius
    temperature_limit: int | None  # at which the card slows down
    power: float | None  # watts
    power_limit: float | None
    throttling: list[str] | None
    processes: list[GpuUser] | None
    owner: str | None  # a job, or "user:program"
    error: str | None


class JobSample(TypedDict):
    name: str
    state: str
    cause: str | None
    reason: str
    step: int | None
    max_steps: int | None
    loss: float | None
    seconds_per_step: float | None
    seconds_left: float | None
    restarts: int
    ended: float | None
    gpus: list[str]
    queue_position: int
    is_spare: bool
    spares: list[SpareState]
    replacements: list[Replacement]


class Sample(TypedDict):
    gpus: list[GpuSample]
    jobs: list[JobSample]
    problems: list[str]  # what kept GPUs or jobs from being read


def unread_gpu(index: int) -> GpuSample:
    return GpuSample(
        index=index,
        name=None,
        load=None,
        memory_used=None,
        memory_total=None,
        temperature=None,
        temperature_limit=None,
        power=None,
        power_limit=None,
        throttling=None,
        processes=None,
        owner=None,
        error=None,
    )
