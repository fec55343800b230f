"""Has whatever uses a file that is still being written wait for it.

An audit hook sees Python open, list, move and delete files, and start programs. stat() has no audit event.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import re
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hostprep.runtime.reporter import this_rank

# By event, the number of its first arguments that are paths.
_LISTS = {"os.listdir": 1, "os.scandir": 1, "os.walk": 1}
_TAKES_A_TREE = {
    "os.rename": 2,
    "os.link": 2,
    "os.remove": 1,
    "os.truncate": 1,
    "shutil.rmtree": 1,
    "shutil.copytree": 1,
}
_WITH_PATHS = {"open": 1, **_LISTS, **_TAKES_A_TREE}
_STARTS_A_PROGRAM = frozenset(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"))
_EVENTS = _WITH_PATHS.keys() | _STARTS_A_PROGRAM
_WRITES = os.O_WRONLY | os.O_RDWR


class _Hold(NamedTuple):
    path: Path
    is_done: Callable[[], bool]
    wait: Callable[[], object]  # raises if the write has failed
    is_checkpoint: bool  # or a single file


_holds: list[_Hold] = []
_own_work = threading.local()


def hold_file(path: Path, done: threading.Event, wait: Callable[[], object]) -> None:
    _hold(_Hold(Path(os.path.realpath(path)), done.is_set, wait, False))


def hold_checkpoint(folder: Path, done: threading.Event, wait: Callable[[], object]) -> None:
    """Other ranks may be writing any file in it."""
    _hold(_Hold(Path(os.path.realpath(folder)), done.is_set, wait, True))


def wait_for_all() -> None:
    _wait(_pending())


def before_reading(path: Any) -> None:
    """For a library that opens files without Python."""
    _see("open", (path, None, os.O_RDONLY))


def before_writing(path: Any) -> None:
    _see("open", (path, None, os.O_WRONLY))


def _hold(hold: _Hold) -> None:
    _install()
    _holds[:] = [*(each for each in _holds if not each.is_done()), hold]


@functools.cache
def _install() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _holds and event in _EVENTS:
            _see(event, arguments)

    sys.addaudithook(audit)
    stat = os.stat
    # Before Python 3.11, pathlib keeps the original.
    os.stat, Path.stat = _watched(stat), _watched(Path.stat)  # type: ignore[method-assign]
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        functions.update([os.stat] if stat in functions else [])
    spawn = multiprocessing.util.spawnv_passfds

    def spawn_later(*arguments: Any) -> int:
        _see("os.spawn", ())
        return spawn(*arguments)

    multiprocessing.util.spawnv_passfds = spawn_later  # type: ignore[assignment]


def _watched(stat: Callable[..., Any]) -> Any:
    @functools.wraps(stat)
    def watched(path: Any, *more: Any, **named: Any) -> Any:
        if _holds:
            _see("stat", (path,))
        return stat(path, *more, **named)

    return watched


def _pending() -> list[_Hold]:
    is_own = getattr(_own_work, "is_on", False) or threading.current_thread().name.startswith("hostprep-")
    return [] if is_own else [hold for hold in _holds if not hold.is_done()]


def _see(event: str, arguments: tuple[Any, ...]) -> None:
    if not (pending := _pending()):
        return
    if event in _STARTS_A_PROGRAM and _is_a_frameworks_own_program():
        return
    if event not in _STARTS_A_PROGRAM:
        named = [
            each
            for each in arguments[: _WITH_PATHS.get(event, 1)]
            if isinstance(each, (str, bytes, os.PathLike))
        ]
        _own_work.is_on = True
        try:
            paths = [Path(os.path.realpath(os.fsdecode(each))) for each in named]
            is_write = event == "open" and bool(arguments[2] & _WRITES)
            pending = [hold for hold in pending if any(_needs(hold, path, event, is_write) for path in paths)]
        except ValueError:  # no path at all, as the call itself will say
            return
        finally:
            _own_work.is_on = False
    _wait(pending)


def _is_a_frameworks_own_program() -> bool:
    """Such as a compiler, or the numactl that DeepSpeed runs in each step on a CPU."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (__file__, subprocess.__file__)
    caller = next((file for file in files if file not in own and "/multiprocessing/" not in file), "")
    return bool(re.search(r"-packages/(deepspeed|torch|triton)/", caller))


def _needs(hold: _Hold, path: Path, event: str, is_write: bool) -> bool:
    if event in _TAKES_A_TREE and hold.path.is_relative_to(path):
        return True
    if not hold.is_checkpoint:
        # A checkpoint's files are there from the start, empty. One that is to replace another is not.
        is_listed = event in _LISTS and path == hold.path.parent and not path.name.startswith("checkpoint-")
        return path == hold.path or is_listed
    if not path.is_relative_to(hold.path):
        return False
    # A script may add files, and ask whether the folders are there.
    return os.path.isfile(path) if is_write or event == "stat" else True


def _wait(holds: list[_Hold]) -> None:
    if holds and threading.current_thread() is threading.main_thread() and this_rank().pid == os.getpid():
        _own_work.is_on = True
        try:
            with this_rank().during("save"):
                for hold in holds:
                    hold.wait()
        finally:
            _own_work.is_on = False
    for hold in holds:
        hold.wait()
