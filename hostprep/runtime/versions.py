"""The releases of the training libraries that the runtime and the recipe are tested with."""

import re

Release = tuple[int, ...]  # a minor one, with its patches

# The recipe is tested with these alone.
_NEWEST: dict[str, Release] = {
    "accelerate": (1, 16),
    "datasets": (5, 2),
    "deepspeed": (0, 20),
    "lightning": (2, 6),
    "peft": (0, 22),
    "pytorch-lightning": (2, 6),
    "transformers": (5, 27),
    "trl": (1, 20),
}
# The runtime's hooks hold from these on.
_OLDEST: dict[str, Release] = {
    "accelerate": (0, 30),
    "deepspeed": (0, 16),
    "lightning": (2, 2),
    "pytorch-lightning": (2, 2),
    "transformers": (4, 40),
}


def release_of(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def tested_requirement(package: str) -> str:
    """The newest tested release, for pip. Just the name, where any release will do."""
    if package not in _NEWEST:
        return package
    major, minor = _NEWEST[package]
    return f"{package}>={major}.{minor},<{major}.{minor + 1}"


def is_tested(package: str, version: str, for_recipe: bool = False) -> bool:
    if package not in _NEWEST:
        return True
    newest = _NEWEST[package]
    return (newest if for_recipe else _OLDEST.get(package, newest)) <= release_of(version) <= newest
