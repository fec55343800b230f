"""The names in a folder of checkpoints, which the ranks, the supervisor and the controller all go by."""

from __future__ import annotations

import re
import time
import uuid
from pathlib import Path

from hostprep.atomic import sync
from hostprep.protocol import manifest

# Trainer looks for "checkpoint-*", and its upload to the hub leaves out "_*".
SET_ASIDE = "_set_aside"
TRIALS_SUFFIX = ".trials"  # of the folder beside a job's `output_dir` in which its trials have theirs
# Holds the checkpoints of a folder's other stages, while one stage has the folder itself.
STAGES = "_stages"


def step_of(checkpoint: Path) -> int | None:
    match = re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", checkpoint.name)
    return int(match[1]) if match else None


def stage_key(folder: Path, number: int) -> str:
    return str(folder if number == 1 else folder / STAGES / str(number))


def steps_in(folder: Path) -> list[int]:
    steps = (step_of(path) for path in folder.glob("checkpoint-*") if path.is_dir())
    return sorted(step for step in steps if step is not None)


def is_unfinished(folder: Path, step: int) -> bool:
    """Whether hostprep saw this save begin and never sealed it."""
    sealed = (folder / f"checkpoint-{step}" / manifest.FILE_NAME).exists()
    return saving_mark(folder, step).exists() and not sealed


def aside_name(name: str) -> str:
    return f"{SET_ASIDE}/{name}.{time.strftime('%Y%m%dT%H%M%S')}-{uuid.uuid4().hex[:4]}"


def set_aside(folder: Path, step: int) -> None:
    if (checkpoint := folder / f"checkpoint-{step}").exists():
        move_aside(checkpoint, folder)
    saving_mark(folder, step).unlink(missing_ok=True)


def move_aside(path: Path, folder: Path) -> None:
    (folder / SET_ASIDE).mkdir(exist_ok=True)
    path.rename(folder / aside_name(path.name))
    sync(folder)


def saving_mark(folder: Path, step: int) -> Path:
    return folder / f".checkpoint-{step}.saving"
