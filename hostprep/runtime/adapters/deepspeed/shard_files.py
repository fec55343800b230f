"""What the names of a DeepSpeed checkpoint's files tell."""

import re
from collections.abc import Iterable


def shard_holders(names: Iterable[str]) -> set[int]:
    """The ranks whose ZeRO shards are among these files."""
    found = (re.search(r"zero_pp_rank_(\d+)_.*optim_states\.pt$", name) for name in names)
    return {int(match[1]) for match in found if match}


def is_split(names: Iterable[str]) -> bool:
    """Whether ranks saved different things: shards of ZeRO, experts, slices of tensors or pipeline stages."""
    pattern = re.compile(r"(zero_pp_rank_|expp_rank_|mp_rank_(?!00)|layer_\d+)[^/]*_states\.pt$")
    return any(map(pattern.search, names))


def needed_files(names: list[str], ranks: list[int]) -> list[str]:
    """Patterns of those that these ranks load. There are none if DeepSpeed did not save it."""
    if not any(name.startswith("global_step") for name in names):
        return []
    needed = ["latest", "global_step*/*model_states.pt"]
    if any("zero_pp_rank_" in name for name in names):
        needed += [f"global_step*/*zero_pp_rank_{rank}_*optim_states.pt" for rank in ranks]
    return needed
