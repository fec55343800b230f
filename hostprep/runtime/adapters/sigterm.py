"""Notes a SIGTERM that the script catches. If it then exits with 0, it looks as if it had finished."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from hostprep.protocol.variables import CONFIG_FILE, SIGTERM_FILE, STATE_DIR_VARIABLE
from hostprep.runtime.adapters.patching import append_to_state, patch


class _SigtermHandler:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self._pid = os.getpid()

    def __call__(self, *arguments: Any) -> Any:
        if os.getpid() == self._pid and _is_the_script():
            append_to_state(SIGTERM_FILE, b"")
        return self.handler(*arguments)


def observe_sigterm(module: Any) -> None:
    @patch(module, "signal")
    def signal(original: Any, signalnum: int, handler: Any) -> Any:
        if signalnum == module.SIGTERM and callable(handler):
            handler = _SigtermHandler(handler)
        return _unwrapped(original(signalnum, handler))

    patch(module, "getsignal")(lambda original, signalnum: _unwrapped(original(signalnum)))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _SigtermHandler) else handler


def _is_the_script() -> bool:
    """Workers, servers and other helpers are ended with SIGTERM in the ordinary course of a job."""
    import json
    import multiprocessing

    try:
        with open(os.path.join(os.environ[STATE_DIR_VARIABLE], CONFIG_FILE), "rb") as file:
            words = " ".join(json.load(file)["job"]["command"]).replace(";", " ").split()
    except (KeyError, OSError, ValueError):
        return False
    main = getattr(sys.modules["__main__"].__spec__, "name", sys.argv[0])
    is_named = main.replace(".__main__", "") in words and "&" not in words
    return is_named and multiprocessing.parent_process() is None
