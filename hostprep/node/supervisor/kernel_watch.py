"""What the kernel has to say about an attempt: faults of its GPUs, and whom the OOM killer took."""

import contextlib
import math
import os
import re
from collections import deque
from collections.abc import Collection

from hostprep.node.supervisor.clock import Clock
from hostprep.node.system.kernel_log import read_kmsg
from hostprep.node.system.machine import Machine

_GPU_DRIVERS = re.compile(r"NVRM|amdgpu")
_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}")
_OOM_KILL = re.compile(r"[Oo]ut of memory.*Killed process (\d+)")


class KernelWatch:
    """Sees what happens from its making until `close`. What it sees is dated by `look`."""

    def __init__(self, machine: Machine, clock: Clock) -> None:
        self._machine, self._clock = machine, clock
        self._kills = self._kills_in_cgroup()
        self._last_kill = -math.inf
        self._lines: deque[tuple[float, str]] = deque(maxlen=1000)
        self._log: int | None = None
        with contextlib.suppress(OSError):
            self._log = os.open(machine.path("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._log, 0, os.SEEK_END)

    def look(self) -> None:
        now = self._clock.monotonic()
        lines = [] if self._log is None else read_kmsg(self._log)
        self._lines += ((now, line) for line in lines if _GPU_DRIVERS.search(line) or _OOM_KILL.search(line))
        if (kills := self._kills_in_cgroup()) != self._kills:
            self._kills, self._last_kill = kills, now

    def close(self) -> None:
        self.look()
        if self._log is not None:
            os.close(self._log)

    def lines_since(self, moment: float, pids: Collection[int], gpus: Collection[str | None]) -> list[str]:
        """Those that concern these processes and these GPUs, of which an unknown one is None."""
        return [line for seen, line in self._lines if seen >= moment and _concerns(line, pids, gpus)]

    def oom_kill_since(self, moment: float) -> bool | None:
        """In this process's control group, which needs no right to the log. None if neither can be read."""
        return None if self._kills is None and self._log is None else self._last_kill >= moment

    def _kills_in_cgroup(self) -> int | None:
        with contextlib.suppress(OSError):
            own = re.search(r"^0::(.*)", self._machine.text("/proc/self/cgroup") or "", re.MULTILINE)
            events = self._machine.text(f"/sys/fs/cgroup{own[1]}/memory.events") if own else None
            if found := re.search(r"^oom_kill (\d+)", events or "", re.MULTILINE):
                return int(found[1])
        return None


def _concerns(line: str, pids: Collection[int], gpus: Collection[str | None]) -> bool:
    if killed := _OOM_KILL.search(line):
        return int(killed[1]) in pids
    if not (gpus and _GPU_DRIVERS.search(line)):
        return False
    named = _ADDRESS.search(line)
    return not named or any(gpu is None or gpu.startswith(named[0]) for gpu in gpus)
