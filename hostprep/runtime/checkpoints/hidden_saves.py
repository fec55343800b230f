"""Keeps extra saves out of the script's sight, since it may list, count or average its checkpoints.

They wait with the stage's checkpoints in `_stages`, from where every launch brings them back.
"""

from __future__ import annotations

import atexit
import contextlib
from pathlib import Path

from hostprep.atomic import sync
from hostprep.protocol.checkpoint_folder import STAGES, steps_in
from hostprep.protocol.manifest import manifest_if_any

_shown_at_exit: dict[Path, int] = {}  # by folder, the stage


def place_of(folder: Path, stage: int) -> Path:
    return folder / STAGES / str(stage)


def hide(folder: Path, stage: int) -> None:
    place = place_of(folder, stage)
    for step in steps_in(folder):
        sealed = manifest_if_any(path := folder / f"checkpoint-{step}")
        if sealed and sealed.is_extra:
            place.mkdir(parents=True, exist_ok=True)
            path.rename(place / path.name)
            sync(place)
            _shown_at_exit[folder] = stage


def keep_hidden(folder: Path) -> None:
    _shown_at_exit.pop(folder, None)


def remove_if_empty(place: Path) -> None:
    with contextlib.suppress(OSError):
        place.rmdir()
        place.parent.rmdir()


@atexit.register
def _show() -> None:
    """The job's status may name one as its checkpoint."""
    for folder, stage in _shown_at_exit.items():
        for path in (place := place_of(folder, stage)).glob("checkpoint-*"):
            with contextlib.suppress(OSError):
                path.rename(folder / path.name)
        remove_if_empty(place)
