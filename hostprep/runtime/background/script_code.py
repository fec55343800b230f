"""Code of the script's that runs because a checkpoint has been saved, such as an `on_save` callback.

It may hand the checkpoint to another process in ways that no audit event shows: a queue, an open connection,
a file that says "ready". So it waits for the writes before it does anything but compute and log.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
import stat
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hostprep.protocol.variables import STATE_DIR_VARIABLE
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.background import readers

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_HARMLESS_PACKAGES = re.compile(
    r"(site|dist)-packages/(transformers|accelerate|trl|torch(?!/distributed)|numpy|tqdm)/"
)
_HARMLESS_STANDARD = re.compile(
    r"(logging/__init__|json|encodings|collections|re|pathlib|os|posixpath|genericpath|codecs|contextlib|enum"
    r"|functools|datetime|dataclasses|typing|abc|_collections_abc|threading|warnings|weakref|_weakrefset"
    r"|multiprocessing/process|locale|_bootlocale)[./]"
)
_HARMLESS_BUILT_IN = re.compile(
    r"builtins|_?(locale|time|datetime|math|io|posix|sys|re|thread|json|codecs|stat|abc|functools|operator|collections)"
    r"|_asyncio"  # from Python 3.12 on, a log record asks for the current task
    r"|(torch|numpy)(?!.*distributed)(\..*)?"
)
# Of the operating system's calls.
_SEEN_BY_OTHERS = re.compile(
    r"write|kill(pg)?|fork|mkdir|(sym|un)?link|utime|open|lstat|rename|replace|remove"
)

_own_print = contextlib.ExitStack()


@contextlib.contextmanager
def watched() -> Iterator[None]:
    if sys.getprofile() is not None:
        readers.wait_for_all()
        yield
        return
    _watch_opens()
    _own_print.enter_context(overridden(builtins, print=functools.partial(_print, builtins.print)))
    sys.setprofile(_see_call)
    try:
        yield
    finally:
        _stop_watching()


def _stop_watching() -> None:
    if sys.getprofile() is _see_call:
        sys.setprofile(None)
    _own_print.close()


def _print(original: Any, *values: Any, **options: Any) -> None:
    """A profile function is not told a call's arguments."""
    if sys.getprofile() is _see_call and _is_a_pipe(options.get("file")):
        _wait()
    original(*values, **options)


def _see_call(frame: FrameType, event: str, called: Any) -> None:
    code = frame.f_code
    if event == "call":
        wakes_a_thread = code.co_filename == threading.__file__ and code.co_name in ("start", "notify")
        if wakes_a_thread or not _is_harmless(code.co_filename):
            _wait()
    elif event == "c_call" and not _is_runtimes(code.co_filename):
        module = getattr(called, "__module__", None) or type(getattr(called, "__self__", None)).__module__
        acts = module == "posix" and _SEEN_BY_OTHERS.fullmatch(called.__name__)
        if acts or _is_a_pipe(getattr(called, "__self__", None)) or not _HARMLESS_BUILT_IN.fullmatch(module):
            _wait()


def _is_a_pipe(stream: Any) -> bool:
    if isinstance(stream, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return stream.fileno() > 2 and not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    return False


@functools.cache
def _watch_opens() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # Appending is what a log does.
        is_new_file = event == "open" and arguments[2] & os.O_CREAT and not arguments[2] & os.O_APPEND
        if is_new_file and sys.getprofile() is _see_call and not _is_heartbeat(arguments[0]):
            _wait()

    sys.addaudithook(audit)


def _is_heartbeat(path: Any) -> bool:
    return str(path).startswith(os.environ[STATE_DIR_VARIABLE])


def _wait() -> None:
    _stop_watching()
    readers.wait_for_all()


@functools.cache
def _is_harmless(file: str) -> bool:
    if "-packages/" in file:
        return bool(_HARMLESS_PACKAGES.search(file))
    return not file.startswith(_STANDARD) or bool(_HARMLESS_STANDARD.match(file, len(_STANDARD)))


def _is_runtimes(file: str) -> bool:
    return "_hostprep_runtime/" in file
