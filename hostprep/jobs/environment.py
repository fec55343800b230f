"""What a job takes from outside its file: a Python environment and secrets."""

import os
import posixpath

from hostprep.errors import InputError
from hostprep.jobs.file.schema import Job


def interpreters_at(python: str) -> list[str]:
    """`python:` names an interpreter, or the prefix that has one."""
    return [python, posixpath.join(python, "bin/python")]


def require_runtime(job: Job, from_step: int | None) -> None:
    if from_step and not job.settings.runtime:
        raise InputError(f"{job.path}: --from-step needs the runtime", "Remove `runtime: false`.")


def require_secrets(job: Job) -> None:
    if missing := [name for name in job.settings.all_secrets if not os.environ.get(name)]:
        raise InputError(
            f"{job.path}: the secret {missing[0]} is not set in your environment",
            f"Export it first. Under sudo, pass it on with `sudo --preserve-env={missing[0]}`.",
        )
