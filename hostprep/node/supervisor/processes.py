"""Finding and ending a job's processes. Workers have sessions of their own, so no group holds them all."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable

import psutil

from hostprep.protocol.variables import STATE_DIR_VARIABLE

_PR_SET_CHILD_SUBREAPER, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL = 36, 47, 4
_KILL_WAIT_SECONDS = 20


def keep_capabilities_from_children() -> None:
    """The unit lets the supervisor read the kernel's log; the job has no business there."""
    ctypes.CDLL(None).prctl(_PR_CAP_AMBIENT, *map(ctypes.c_ulong, (_PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)))


def become_subreaper() -> None:
    """Makes this process the parent of any descendant whose own parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def orphans(state_dir: str) -> list[psutil.Process]:
    """What a killed supervisor of this job left running, known by a variable that it set."""
    me = psutil.Process()
    spared = {me, *me.parents()}
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.uids().real != os.getuid() or process in spared:
                continue
            if process.environ().get(STATE_DIR_VARIABLE) == state_dir:
                found.update([process, *process.children(recursive=True)])
    return running(found)


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill_all(find: Callable[[], list[psutil.Process]]) -> set[int]:
    """Returns the ids of those that would not die, being stuck in a driver or on a mount."""
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    dying: list[psutil.Process] = []
    while (dying := running({*dying, *find()})) and time.monotonic() < deadline:
        # Parents first, or a shell could run its next command on seeing a child die.
        send(sorted(dying, key=lambda process: (process.create_time(), process.pid)), signal.SIGKILL)
        time.sleep(0.05)
    return {process.pid for process in dying}


def with_ids(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return running(found)


def running(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            # A process shows as a zombie while its other threads still hold files and memory.
            if process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                alive.append(process)
    return alive
