"""What a job takes from outside its file: a Python environment and secrets."""

import hashlib
import os
from pathlib import Path

from hostprep.config.job import Job
from hostprep.errors import InputError


def environment_name(requirements: list[str], python_version: str) -> str:
    """Jobs with the same requirements share an environment, and changed requirements never alter one."""
    digest = hashlib.sha256("\n".join(requirements).encode()).hexdigest()
    return f"py{python_version}-{digest[:12]}"


def user_folder(xdg_variable: str, default: str) -> Path:
    return Path(os.environ.get(xdg_variable) or Path.home() / default) / "hostprep"


def require_secrets(job: Job) -> None:
    if missing := [name for name in job.settings.secrets if not os.environ.get(name)]:
        raise InputError(
            f"{job.path}: the secret {missing[0]} is not set in your environment",
            f"Export it first. Under sudo, pass it on with `sudo --preserve-env={missing[0]}`.",
        )
