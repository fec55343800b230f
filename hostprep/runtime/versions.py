"""The releases of the training libraries that the runtime and the recipe are tested with."""

import re

# A minor release each, with its patches: these libraries change their private parts in any other.
_TESTED = {
    "accelerate": (1, 16),
    "datasets": (5, 2),
    "deepspeed": (0, 20),
    "peft": (0, 22),
    "transformers": (5, 27),
    "trl": (1, 20),
}


def tested_requirement(package: str) -> str:
    """For pip. Just the name, where any release will do."""
    if package not in _TESTED:
        return package
    major, minor = _TESTED[package]
    return f"{package}>={major}.{minor},<{major}.{minor + 1}"


def is_tested(package: str, version: str) -> bool:
    return package not in _TESTED or tuple(map(int, re.findall(r"\d+", version)[:2])) == _TESTED[package]
