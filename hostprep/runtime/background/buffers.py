"""Host memory for the tensors of a save. Reused, since a copy to fresh memory takes many times as long."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import threading

from hostprep.runtime import host_memory

_GRANULE = 2**16
_MADV_WIPEONFORK = 18
_UNUSED_SAVES = 2  # after which a buffer is let go


class Buffers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[tuple[int, mmap.mmap]] = []  # with the number of the last save that used each
        self._taken = self._saves = 0

    @property
    def size(self) -> int:
        return self._taken + sum(len(buffer) for _, buffer in self._free)

    def take(self, size: int) -> mmap.mmap | None:
        """None if the node cannot spare that much."""
        size = -(-size // _GRANULE) * _GRANULE
        with self._lock:
            if fitting := next((each for each in self._free if len(each[1]) == size), None):
                self._free.remove(fitting)
            buffer = fitting[1] if fitting else _allocate(size)
            self._taken += size if buffer else 0
            return buffer

    def give_back(self, buffer: mmap.mmap) -> None:
        with self._lock:
            self._taken -= len(buffer)
            self._free.append((self._saves, buffer))

    def begin_save(self) -> None:
        with self._lock:
            self._saves += 1
            self._free = [each for each in self._free if self._saves - each[0] <= _UNUSED_SAVES]

    def release(self) -> None:
        with self._lock:
            self._free = []

    def release_if_short(self) -> None:
        if self._free and host_memory.is_short():
            self.release()


@functools.cache
def own_buffers() -> Buffers:
    return Buffers()


def _allocate(size: int) -> mmap.mmap | None:
    # The node's other ranks may be asking for as much at this moment.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("HOSTPREP_PROCESSES") or 1)
    if size * ranks > host_memory.spare_bytes():
        return None
    try:
        buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        return None
    # A data loader's workers would otherwise keep the old pages when the next save overwrites them.
    for advice in (_MADV_WIPEONFORK, getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)):
        with contextlib.suppress(OSError):
            buffer.madvise(advice)
    return buffer
