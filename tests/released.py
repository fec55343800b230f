"""The previous release, from this checkout's history."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

COMMIT = "72ba809"
_GIT = ["git", "-C", str(Path(__file__).parents[1])]


def unpack(folder):
    """Put its source into the folder, and return a `hostprep` command that runs it on today's libraries."""
    try:
        archive = subprocess.run([*_GIT, "archive", COMMIT], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(
            f"this checkout lacks commit {COMMIT}, the previous release; `git fetch --unshallow` gets it"
        )
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    command = folder / "run-hostprep"
    argv = ["env", f"PYTHONPATH={folder}", sys.executable, "-P", "-m", "hostprep"]
    command.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
    command.chmod(0o755)
    return command
