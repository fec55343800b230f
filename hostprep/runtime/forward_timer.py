"""How long the forward passes take on a GPU, whose kernels run long after Python has queued them."""

from __future__ import annotations

from typing import Any

import torch


class ForwardTimer:
    """It does nothing for a rank that has no GPU, or no peer to be compared with."""

    def __init__(self, device: Any, world_size: int) -> None:
        self.is_on = device.type == "cuda" and world_size > 1
        self._began: Any = None
        self._passes: list[tuple[Any, Any]] = []

    def begin(self) -> None:
        if self.is_on:
            self._began = _recorded_event()

    def end(self) -> None:
        if self._began is not None:
            self._passes.append((self._began, _recorded_event()))
            self._began = None

    def take_seconds(self) -> float:
        """Of the passes that have ended. It never waits for the GPU."""
        passes, self._passes = self._passes, []
        return (
            float(sum(began.elapsed_time(end) for began, end in passes if began.query() and end.query()))
            / 1000
        )


def _recorded_event() -> Any:
    event: Any = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
