"""What `setup` and `expand` put in front of a job's launch command."""

import json
import posixpath
from dataclasses import replace
from pathlib import Path

from hostprep.jobs.file.schema import JobFile
from hostprep.jobs.launch.launchers import LaunchCommand
from hostprep.runtime import setup_runner

_RUNNER, _DESCRIPTION = "setup_runner.py", "setup.json"


def with_setup(launch: LaunchCommand, settings: JobFile, python: str, state_dir: str) -> LaunchCommand:
    if not (settings.setup or settings.expand):
        return launch
    runner = [python, "-I", *(posixpath.join(state_dir, name) for name in (_RUNNER, _DESCRIPTION))]
    told = {"commands": settings.setup, "secrets": settings.secrets, "expand": settings.expand}
    files = {_RUNNER: Path(setup_runner.__file__).read_text(encoding="utf-8"), _DESCRIPTION: json.dumps(told)}
    return replace(
        launch,
        command=[*runner, *launch.command],
        files=launch.files | files,
        env=launch.env | ({"HOSTPREP_IMAGE": settings.image} if settings.image else {}),
        setup=runner if settings.setup else [],
    )
