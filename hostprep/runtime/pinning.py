"""Keeps a rank on the cores and the memory that lie closest to its GPU.

A command or a script may narrow the visible GPUs itself, so each process decides by its own variables, and
again whenever it changes them.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Mapping
from typing import Any, TypedDict

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_DEFAULT, _MPOL_PREFERRED = 0, 1
_DECIDING = {
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("CUDA_DEVICE_ORDER", "LOCAL_RANK", "WORLD_SIZE"),
}


class Card(TypedDict):
    uuid: str
    node: str | None  # None if that is unknown, or has none of the job's cores


class Topology(TypedDict):
    cards: list[Card]  # all of the machine's, in the driver's order
    cores: dict[str, list[int]]  # by NUMA node, those of `allowed`
    allowed: list[int]
    is_amd: bool
    are_alike: bool  # CUDA puts the fastest card first, so its order is the driver's only then


def node_of_rank(topology: Topology, env: Mapping[str, str]) -> str | None:
    """None for a launcher, and wherever the GPU would be a guess."""
    cards, rank = _visible(topology, env), env.get("LOCAL_RANK", "")
    if len(cards) == 1:
        return cards[0]["node"]
    if not rank.isdecimal() or int(rank) >= len(cards):
        return None
    # A program that starts its own ranks on some of the GPUs, as Lightning does, may take any of them.
    is_own_launch = not {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"} & env.keys() and "WORLD_SIZE" in env
    if is_own_launch and int(env["WORLD_SIZE"]) < len(cards) * int(env.get("HOSTPREP_NODES", "1")):
        return None
    return cards[int(rank)]["node"]


def _visible(topology: Topology, env: Mapping[str, str]) -> list[Card]:
    cards, named = topology["cards"], env.get("CUDA_VISIBLE_DEVICES")
    if not topology["is_amd"]:
        return _narrowed(cards, named, topology["are_alike"] or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
    if "GPU_DEVICE_ORDINAL" in env:
        return []
    # HIP counts among those that ROCr has left.
    return _narrowed(_narrowed(cards, env.get("ROCR_VISIBLE_DEVICES")), env.get("HIP_VISIBLE_DEVICES", named))


def _narrowed(cards: list[Card], named: str | None, is_in_order: bool = True) -> list[Card]:
    if named is None:
        return cards if is_in_order else []
    chosen = []
    for name in (name.strip() for name in named.split(",")):
        if name.isdecimal() and int(name) < len(cards) and is_in_order:
            chosen.append(cards[int(name)])
        else:
            by_uuid = (card for card in cards if name.startswith("GPU-") and card["uuid"].startswith(name))
            chosen.append(next(by_uuid, Card(uuid=name, node=None)))
    return chosen


def follow_the_gpu(described: str) -> None:
    """Call it before any thread or large allocation exists."""
    topology, put, unset = json.loads(described), os.putenv, os.unsetenv

    def decide_again(key: Any, value: Any) -> None:
        # CUDA reads its variables once. A later change is meant for a child.
        has_begun = getattr(sys.modules.get("torch.cuda"), "is_initialized", lambda: False)
        if (name := os.fsdecode(key)) in _DECIDING and not has_begun():
            others = {each: text for each, text in os.environ.items() if each != name}
            _pin(topology, others if value is None else {**others, name: os.fsdecode(value)})

    def putenv(key: Any, value: Any, /) -> None:
        put(key, value)
        decide_again(key, value)

    def unsetenv(key: Any, /) -> None:
        unset(key)
        decide_again(key, None)

    _pin(topology, os.environ)
    os.putenv, os.unsetenv = putenv, unsetenv  # os.environ calls these


def _pin(topology: Topology, env: Mapping[str, str]) -> None:
    now = sorted(os.sched_getaffinity(0))
    if now not in (topology["allowed"], *topology["cores"].values()):
        return  # taskset, numactl or the script has chosen
    try:
        node = node_of_rank(topology, env)
        cores = topology["allowed"] if node is None else topology["cores"][node]
        if cores == now:
            return
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        _prefer_memory(node)
    except (KeyError, OSError, ValueError) as problem:
        print(f"hostprep: WARNING: this rank is not pinned to its NUMA node ({problem!r})", file=sys.stderr)


def _prefer_memory(node: str | None) -> None:
    number = int(node or 0)
    words = (ctypes.c_ulong * (number // 64 + 1))()
    words[-1] = 0 if node is None else 1 << number % 64
    mode = _MPOL_DEFAULT if node is None else _MPOL_PREFERRED
    call = map(ctypes.c_long, (_SET_MEMPOLICY[os.uname().machine], mode))
    if ctypes.CDLL(None, use_errno=True).syscall(*call, words, ctypes.c_ulong(len(words) * 64 + 1)):
        raise OSError(ctypes.get_errno(), "set_mempolicy was refused")
