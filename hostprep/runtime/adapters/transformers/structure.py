"""The files of a Trainer's checkpoint. This module is its `CheckpointLayout`."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from hostprep.protocol.manifest import list_files
from hostprep.runtime.adapters.deepspeed import shard_files
from hostprep.runtime.checkpoints.file_formats import is_whole

STATE_FILE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*pytorch_model*", "*adapter_model.bin")
_OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0/*")


def saved_state(checkpoint: Path) -> dict[str, Any]:
    return dict(json.loads((checkpoint / STATE_FILE).read_bytes()))


def is_sharded(names: Iterable[str]) -> bool:
    return bool(shard_files.shard_holders(names))


def is_split(names: Iterable[str]) -> bool:
    return shard_files.is_split(names)


def has_random_state(names: Collection[str], rank: int) -> bool:
    """As Trainer names it, or accelerate for a Loop."""
    choices = [f"rng_state_{rank}.pth", f"random_states_{rank}.pkl"]
    return any(name in names for name in choices) or (rank == 0 and "rng_state.pth" in names)


def has_optimizer_state(names: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in (*_OPTIMIZER, "global_step*"))


def saved_world_size(checkpoint: Path) -> int | None:
    """As far as the names of its files tell."""
    names = list_files(checkpoint)
    seeded = {int(match[1]) for name in names if (match := re.fullmatch(r"rng_state_(\d+)\.pth", name))}
    if seeded:
        # A single process leaves the number out, so there were at least two.
        return max(1, *seeded, *shard_files.shard_holders(names)) + 1
    return 1 if "rng_state.pth" in names else None


def structural_problem(checkpoint: Path, step: int, ranks: list[int]) -> str | None:
    """Finds missing and cut files, not wrong bytes."""
    names = sorted(list_files(checkpoint))
    if "checkpoint-is-incomplete.txt" in names:
        return "transformers marked it as incomplete"
    for choices in _needed(names, ranks):
        if not any(fnmatch(name, pattern) for name in names for pattern in choices):
            return f"{choices[0]} is missing"
    for name in names:
        try:
            if problem := _file_problem(checkpoint / name, step):
                return f"{name} {problem}"
        except (AttributeError, KeyError, TypeError, ValueError):
            return f"{name} is damaged"
    return None


def _needed(names: list[str], ranks: list[int]) -> list[tuple[str, ...]]:
    """Each entry lists patterns of which one must match."""
    of_deepspeed: list[tuple[str, ...]] = [(pattern,) for pattern in shard_files.needed_files(names, ranks)]
    state = of_deepspeed or [_WEIGHTS, _OPTIMIZER, ("scheduler.pt",)]
    return [(STATE_FILE,), *state, *((f"rng_state_{rank}.pth", "rng_state.pth") for rank in ranks)]


def _file_problem(path: Path, step: int) -> str | None:
    if path.name == STATE_FILE:
        found = json.loads(path.read_bytes())["global_step"]
        return None if found == step else f"is of step {found}"
    if path.name.endswith(".index.json"):
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        missing = [name for name in shards if not (path.parent / name).exists()]
        return f"lists {missing[0]}, which is missing" if missing else None
    if path.suffix in (".safetensors", ".pt", ".pth") or path.match("*_model*.bin"):
        return None if is_whole(path) else "is cut short"
    return None
