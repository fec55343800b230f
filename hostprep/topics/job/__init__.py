"""A job on one of its nodes: its code, environment and unit."""

from hostprep.topics.job.deployment import STARTS_FROM, Command, Deployment, Layout, configured_place
from hostprep.topics.job.starting import PARTS, job_part

__all__ = ["PARTS", "STARTS_FROM", "Command", "Deployment", "Layout", "configured_place", "job_part"]
