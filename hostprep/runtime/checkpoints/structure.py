"""Whether a checkpoint without a manifest looks complete. Finds missing and cut files, not wrong bytes."""

import json
import re
import zipfile
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from hostprep.protocol.manifest import list_files

_WEIGHTS = ("*.safetensors", "*pytorch_model*", "*adapter_model.bin")
_OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0/*")


def shard_holders(names: Iterable[str]) -> set[int]:
    """The ranks whose ZeRO shards are among these files."""
    found = (re.search(r"zero_pp_rank_(\d+)_.*optim_states\.pt$", name) for name in names)
    return {int(match[1]) for match in found if match}


def has_optimizer_state(names: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in (*_OPTIMIZER, "global_step*"))


def saved_world_size(checkpoint: Path) -> int | None:
    """As far as the names of its files tell."""
    names = list_files(checkpoint)
    seeded = {int(match[1]) for name in names if (match := re.fullmatch(r"rng_state_(\d+)\.pth", name))}
    if seeded:
        # A single process leaves the number out, so there were at least two.
        return max(1, *seeded, *shard_holders(names)) + 1
    return 1 if "rng_state.pth" in names else None


def structural_problem(checkpoint: Path, step: int, ranks: list[int]) -> str | None:
    """`ranks` are those whose own files belong in this copy of the checkpoint."""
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
    needed: list[tuple[str, ...]] = [("trainer_state.json",)]
    if any(name.startswith("global_step") for name in names):
        needed += [("latest",), ("global_step*/*model_states.pt",)]
        if any("zero_pp_rank_" in name for name in names):
            needed += [(f"global_step*/*zero_pp_rank_{rank}_*optim_states.pt",) for rank in ranks]
    else:
        needed += [_WEIGHTS, _OPTIMIZER, ("scheduler.pt",)]
    return needed + [(f"rng_state_{rank}.pth", "rng_state.pth") for rank in ranks]


def _file_problem(path: Path, step: int) -> str | None:
    if path.name == "trainer_state.json":
        found = json.loads(path.read_bytes())["global_step"]
        return None if found == step else f"is of step {found}"
    if path.name.endswith(".index.json"):
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return next(
            (f"lists {name}, which is missing" for name in shards if not (path.parent / name).exists()), None
        )
    if path.suffix == ".safetensors":
        return None if _safetensors_is_whole(path) else "is cut short"
    if path.suffix in (".pt", ".pth") or path.match("*_model*.bin"):
        # torch.save() writes a zip file, whose index comes last.
        return None if zipfile.is_zipfile(path) else "is cut short"
    return None


def _safetensors_is_whole(path: Path) -> bool:
    size = path.stat().st_size
    with open(path, "rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if 8 + header_size > size:
            return False
        tensors = json.loads(file.read(header_size))
    tensors.pop("__metadata__", None)
    data_size: int = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
    return size == 8 + header_size + data_size
