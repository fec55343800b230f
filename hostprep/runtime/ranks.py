"""Agreement between ranks, through the process group that the job has already made."""

import atexit
import functools
import math
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_GLOO_SETTLES_SECONDS = 1
_LONGEST_POLL_SECONDS = 0.1
_MOST_UNREAD = 8  # messages from one rank to another, which the store holds in memory


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


@functools.cache
def let_gloo_settle_at_exit() -> None:
    """Its threads need the GIL to let go of their last tensors, and abort a Python that is shutting down."""
    atexit.register(time.sleep, _GLOO_SETTLES_SECONDS)


def sum_over_ranks(counts: list[Any], device: Any) -> list[float]:
    """Each number or tensor, summed over all ranks. For the main thread, and cheap enough for every step."""
    summed = torch.stack([torch.as_tensor(count, dtype=torch.float32, device=device) for count in counts])
    if _is_distributed():
        torch.distributed.all_reduce(summed)
    return list(summed.tolist())


class StoreRanks:
    """Talks through the group's key-value store, so any thread may, and no collective's timeout applies."""

    def __init__(self, topic: str) -> None:
        self.rank: int = torch.distributed.get_rank() if _is_distributed() else 0
        self.size: int = torch.distributed.get_world_size() if _is_distributed() else 1
        self._store: Any = torch.distributed.distributed_c10d._get_default_store() if self.size > 1 else None
        self._topic = topic
        self._round = 0
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    @classmethod
    def with_new_topic(cls, device: Any) -> "StoreRanks":
        """A store may outlive the ranks that used it, and still hold their keys."""
        numbers = sum_over_ranks([secrets.randbelow(4096) for _ in range(4)], device)
        return cls(f"hostprep/{numbers}")

    def subtopic(self, name: str) -> "StoreRanks":
        return StoreRanks(f"{self._topic}/{name}")

    def gather(self, value: T, patience: float = math.inf) -> list[T]:
        if self.size == 1:
            return [value]
        self._round += 1
        keys = [f"{self._topic}/{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))
        _wait_until(lambda: self._store.check(keys), patience)
        values = [pickle.loads(self._store.get(key)) for key in keys]
        self._store.delete_key(f"{self._topic}/{self._round - 1}/{self.rank}")  # whoever is here has read it
        return values

    def send(self, receiver: int, data: bytes) -> None:
        self._sent[receiver] += 1
        link, number = f"{self._topic}/{self.rank}-to-{receiver}", self._sent[receiver]
        _wait_until(lambda: not self._store.check([f"{link}/{number - _MOST_UNREAD}"]))
        self._store.set(f"{link}/{number}", data)

    def receive(self, sender: int) -> bytes:
        self._received[sender] += 1
        key = f"{self._topic}/{sender}-to-{self.rank}/{self._received[sender]}"
        _wait_until(lambda: self._store.check([key]))
        data: bytes = self._store.get(key)
        self._store.delete_key(key)
        return data


def _wait_until(condition: Callable[[], bool], patience: float = math.inf) -> None:
    """A blocking wait would hold the store's one connection against the other threads, NCCL's among them."""
    pause, deadline = 0.001, time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
