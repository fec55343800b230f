"""Real nodes on one machine: containers and virtual machines that run systemd and sshd."""

from .lab import Lab
from .processes import CommandFailed, wait_until
from .requirements import HOST_PACKAGES, missing_requirements

__all__ = ["HOST_PACKAGES", "CommandFailed", "Lab", "missing_requirements", "wait_until"]
