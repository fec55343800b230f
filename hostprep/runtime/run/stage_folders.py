"""The stages that train in one folder, one after another: which one this is, and where the others' work is.

The stage that trains has its checkpoints in the folder itself, as the script expects. The others' lie in
`_stages/NUMBER`. Each move is one rename, and manifests name their stage, so a kill at any point is harmless.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from hostprep.atomic import replace_file, sync
from hostprep.protocol.checkpoint_folder import STAGES, is_unfinished, move_aside, set_aside, steps_in
from hostprep.protocol.manifest import Manifest, manifest_if_any
from hostprep.runtime.run.record import RunRecord

_CURRENT = "current"


@dataclass(frozen=True)
class FoundCheckpoint:
    """A checkpoint, or a part of one, before it is known whose it is."""

    stage: int
    step: int
    manifest: Manifest | None
    path: str
    is_copy: bool = False
    host: str = ""  # that has it, where the nodes share no folder

    @property
    def run_id(self) -> str:
        return self.manifest.run_id if self.manifest else ""


def found_in(folder: Path) -> list[FoundCheckpoint]:
    """Without saves that never finished."""
    places = {folder: _current(folder)}
    places |= {path: int(path.name) for path in folder.glob(f"{STAGES}/*") if path.name.isdecimal()}
    found = []
    for place, stage in places.items():
        for step in steps_in(place):
            if not is_unfinished(place, step):
                sealed = manifest_if_any(path := place / f"checkpoint-{step}")
                found.append(FoundCheckpoint(sealed.train_call if sealed else stage, step, sealed, str(path)))
    return found


def switch_to(folder: Path, number: int) -> None:
    found = found_in(folder)
    for each in found:
        if each.stage != number:
            _move(each, folder / STAGES / str(each.stage), folder)
    if _current(folder) != number:
        for step in steps_in(folder):
            if is_unfinished(folder, step):
                set_aside(folder, step)
        (folder / STAGES).mkdir(exist_ok=True)
        replace_file(folder / STAGES / _CURRENT, f"{number}\n".encode())
    for each in found:
        if each.stage == number:
            _move(each, folder, folder)


def choose(
    records: dict[int, RunRecord | None],
    visited: Collection[int],
    misfit: Callable[[int, RunRecord], tuple[int, int]],
    has_loaded_weights: bool,
) -> int:
    """The next in order, unless another fits better: a script may skip a stage whose result it finds.

    `misfit` counts the settings that differ, and the other clues against a stage.
    """
    following = max(visited, default=0) + 1
    candidates = []
    for number, record in records.items():
        counts = misfit(number, record) if record else (0, 0)
        if number >= following or (number not in visited and record and counts == (0, 0)):
            is_built_on_them = has_loaded_weights and bool(record and record.inherited)
            candidates.append((counts, not is_built_on_them, number < following, number))
    if not candidates:
        return following
    counts, _, _, best = min(candidates)
    return best if following in records or (records[best] and not counts[0]) else following


def _current(folder: Path) -> int:
    path = folder / STAGES / _CURRENT
    return int(path.read_text()) if path.exists() else 1


def _move(found: FoundCheckpoint, place: Path, folder: Path) -> None:
    if (checkpoint := Path(found.path)).parent == place:
        return
    place.mkdir(parents=True, exist_ok=True)
    if place == folder:
        set_aside(folder, found.step)
    elif (place / checkpoint.name).exists():
        move_aside(place / checkpoint.name, folder)
    checkpoint.rename(place / checkpoint.name)
    sync(place)
