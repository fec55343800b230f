"""Tells the programs that start ranks from the ranks."""

from __future__ import annotations

import os

_LAUNCHERS = ("accelerate.commands.launch", "torch.distributed.run", "accelerate", "torchrun", "deepspeed")


def is_a_launcher(argv: list[str]) -> bool:
    return any(os.path.basename(word) in _LAUNCHERS for word in argv[1:3])
