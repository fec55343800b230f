"""Resuming one of bitsandbytes' paged optimizers on several GPUs (its issues 782 and 1708)."""

from typing import Any


def unmark_loaded_state(prepared: Any) -> None:
    """State that was loaded straight onto a GPU is in ordinary memory, but still marked as paged.

    CUDA refuses to prefetch it, which ends the process at the first step. Memory that really is paged
    counts as the CPU's, so it never has its weight's device.
    """
    optimizer = getattr(prepared, "optimizer", prepared)
    if not getattr(optimizer, "is_paged", False):
        return
    for weight, state in optimizer.state.items():
        for value in state.values():
            if getattr(value, "is_paged", False) and value.device == weight.device:
                value.is_paged = False
