"""Finding and ending a job's processes. Workers have sessions of their own, so no group holds them all."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable

import psutil

from hostprep.protocol.variables import STATE_DIR_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execvp(sys.argv[1], sys.argv[1:])"
)
_KILL_WAIT_SECONDS = 20


class Descendants:
    """The processes that this one starts from now on, including those whose parent has died."""

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._earlier = set(psutil.Process().children(recursive=True))

    def alive(self) -> list[psutil.Process]:
        return running(set(psutil.Process().children(recursive=True)) - self._earlier)

    def reap(self, except_pid: int) -> None:
        """Collect the adopted processes that have exited."""
        for child in psutil.Process().children():
            if child.pid != except_pid and child not in self._earlier:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)


def mortal(command: list[str]) -> list[str]:
    """The command, made to die with the thread that starts it."""
    return [sys.executable, "-I", "-c", _DIE_WITH_PARENT, *command]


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


def kill_all(find: Callable[[], list[psutil.Process]]) -> list[psutil.Process]:
    """Returns those that would not die, being stuck in a driver or on a mount."""
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    dying: list[psutil.Process] = []
    while (dying := running({*dying, *find()})) and time.monotonic() < deadline:
        # Parents first, or a shell could run its next command on seeing a child die.
        send(sorted(dying, key=lambda process: (process.create_time(), process.pid)), signal.SIGKILL)
        time.sleep(0.05)
    return dying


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
