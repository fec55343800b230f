"""What a job's `requires` asks of a node, held against the node itself."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hostprep.errors import HostprepError
from hostprep.node.probe.capacity import GpuCapacity, capacity, card_named
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.wording import counted, size_text

CHECK = "requires"

# Firmware, ECC and the file system take their part: a "24 GB" A10G shows 22.5 GiB.
_SHOWN_SHARE = 0.9


def require(machine: Machine, wanted: dict[str, Any], gpus: Sequence[str], output_dir: str) -> None:
    """`gpus` are the job's, as CUDA_VISIBLE_DEVICES would name them."""
    if wanted and (unmet := list(dict.fromkeys(_unmet(machine, wanted, gpus, Path(output_dir))))):
        raise HostprepError(
            f"the job requires {'; '.join(unmet)}",
            f"Run it on another node, or pass --force, or set `ignore_checks: [{CHECK}]`.",
        )


def _unmet(machine: Machine, wanted: dict[str, Any], gpus: Sequence[str], output: Path) -> Iterator[str]:
    has = capacity.read(machine, ProbeRequest())
    if (cpus := len(os.sched_getaffinity(0))) < wanted.get("cpus", 0):
        yield f"{counted(wanted['cpus'], 'CPU')}, and has {cpus}"
    volume = next(folder for folder in (output, *output.parents) if folder.exists())
    for key, what, size in (
        ("memory", "of memory", has["memory"]),
        ("disk", f"on the volume of {output}", shutil.disk_usage(volume).total),
        ("shared_memory", "in /dev/shm", _size_of(machine.path("/dev/shm"))),
    ):
        if size < wanted.get(key, 0) * _SHOWN_SHARE:
            yield f"{size_text(wanted[key])} {what}, and has {size_text(size)}"
    needed = wanted.get("gpus", int(any("gpu_" in key for key in wanted)))
    if len(gpus) < needed:
        yield f"{counted(needed, 'GPU')}, and has {len(gpus) or 'none'}"
    elif any("gpu_" in key for key in wanted):
        yield from _unmet_by_cards(wanted, [card_named(has, name) for name in gpus])


def _unmet_by_cards(wanted: dict[str, Any], cards: list[GpuCapacity]) -> Iterator[str]:
    total = sum(card["memory"] or 0 for card in cards)
    if total < wanted.get("total_gpu_memory", 0) * _SHOWN_SHARE:
        yield f"{size_text(wanted['total_gpu_memory'])} in all its GPUs, and has {size_text(total)}"
    for card in cards:
        name, memory = card["name"], card["memory"] or 0
        if memory < wanted.get("gpu_memory", 0) * _SHOWN_SHARE:
            yield f"{size_text(wanted['gpu_memory'])} in each GPU, and its {name} has {size_text(memory)}"
        if (names := wanted.get("gpu_names")) and not any(_is_called(name, each) for each in names):
            yield f"{' or '.join(names)} GPUs, and has {name}"
        if wanted.get("gpu_vendor", card["vendor"]) != card["vendor"]:
            yield f"{wanted['gpu_vendor'].upper()} GPUs, and has {name}"


def _size_of(folder: Path) -> int:
    return shutil.disk_usage(folder).total if folder.is_dir() else 0


def _is_called(name: str, wanted: str) -> bool:
    """By whole words, so that "RTX4090" is a "GeForce RTX 4090", and "A10" no "A100"."""
    words, joined = re.findall(r"[a-z0-9]+", name.lower()), re.sub(r"[^a-z0-9]", "", wanted.lower())
    return any(joined in itertools.accumulate(words[start:]) for start in range(len(words)))
