"""A job on one of its nodes: its code, environment and unit."""

from hostprep.jobs.targets.systemd.deployment import (
    STARTS_FROM,
    Command,
    Deployment,
    NodeLayout,
    configured_place,
)
from hostprep.jobs.targets.systemd.starting import PARTS, job_part

__all__ = ["PARTS", "STARTS_FROM", "Command", "Deployment", "NodeLayout", "configured_place", "job_part"]
