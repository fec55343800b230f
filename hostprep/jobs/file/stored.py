"""A job file as it was read, kept on the nodes, so that `job replace` needs only the job's name."""

from pathlib import Path
from typing import Any

from hostprep.jobs.file.deepspeed_file import DeepSpeedFile
from hostprep.jobs.file.overrides import Overrides
from hostprep.jobs.file.schema import Job, JobFile


def stored(job: Job) -> dict[str, Any]:
    settings = job.settings.model_dump(mode="json", exclude_unset=True, exclude={"resume"})
    option = job.settings.resume_option
    return {
        "file": job.path.name,
        "settings": settings | {"resume": option.model_dump() if option else job.settings.resume},
        "requirements": job.requirements,
        "deepspeed": job.deepspeed_file and job.deepspeed_file.config,
        "accelerate": job.accelerate_config,
        "name": job.overrides.name,
        "assignments": list(job.overrides.assignments),
    }


def restored(record: dict[str, Any], folder: Path) -> Job:
    """`folder` has the job's code."""
    deepspeed = record["deepspeed"]
    return Job(
        JobFile.model_validate(record["settings"]),
        folder / record["file"],
        record["requirements"],
        None if deepspeed is None else DeepSpeedFile("its DeepSpeed file", deepspeed),
        record["accelerate"],
        Overrides(record["name"], record["assignments"]),
    )
