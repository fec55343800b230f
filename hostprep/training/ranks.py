"""Agreement between ranks, through the process group that the job has already made."""

from typing import Any, TypeVar, cast

import torch

T = TypeVar("T")


class TorchRanks:
    def __init__(self, device: Any) -> None:
        self._device = device
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank: int = torch.distributed.get_rank() if distributed else 0
        self.size: int = torch.distributed.get_world_size() if distributed else 1

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return cast("list[T]", values)

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set; cheap enough for every step."""
        if self.size == 1:
            return flag
        count = torch.tensor([int(flag)], device=self._device)
        torch.distributed.all_reduce(count)
        return bool(count.item())
