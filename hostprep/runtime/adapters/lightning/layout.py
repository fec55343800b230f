"""The files of a Lightning job's checkpoint. This module is its `CheckpointLayout`."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.manifest import list_files
from hostprep.runtime.adapters.deepspeed import shard_files

MODEL = "model.ckpt"  # as Lightning writes it; a folder under a strategy that shards
BEST = "best.ckpt"  # the script's best file, if that is new and not the same as MODEL
CHANGES = "hostprep-changes.pt"  # from MODEL, where that is a file of the script's
STATE = "hostprep-lightning-state.json"
RANK = "hostprep-rank-{}.pt"

_VERSION = 1


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    (checkpoint / STATE).write_text(json.dumps({"version": _VERSION, **state}, indent=2) + "\n")


def read_state(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / STATE).exists():
        raise RefusalError(f"{checkpoint} was not saved by Lightning. Give the job another output folder.")
    state: dict[str, Any] = json.loads((checkpoint / STATE).read_bytes())
    if state["version"] > _VERSION:
        raise RefusalError(f"{checkpoint / STATE} has format version {state['version']}. Upgrade hostprep.")
    return state


def is_sharded(names: Iterable[str]) -> bool:
    """torch's distributed checkpoints do not count, since any number of ranks loads them as they are."""
    return bool(shard_files.shard_holders(names))


def is_split(names: Iterable[str]) -> bool:
    return shard_files.is_split(names)


def has_random_state(names: Collection[str], rank: int) -> bool:
    return RANK.format(rank) in names


def saved_world_size(checkpoint: Path) -> int | None:
    return len(list(checkpoint.glob(RANK.format("*")))) or None


def structural_problem(checkpoint: Path, step: int, ranks: list[int]) -> str | None:
    """Finds missing and cut files, not wrong bytes."""
    for name in (STATE, MODEL, *map(RANK.format, ranks)):
        if not (checkpoint / name).exists():
            return f"{name} is missing"
    try:
        needed = read_state(checkpoint)["files"]
    except (KeyError, ValueError):
        return f"{STATE} is damaged"
    for name in (*needed, *list_files(checkpoint)):
        if name.endswith((".pt", ".ckpt")) and not zipfile.is_zipfile(checkpoint / name):
            return f"{name} is missing or cut short"
    return None
