"""Notes what any script does, Trainer or not: where it saves, which weights it loads, a SIGTERM it catches.

Nothing here changes what the script does. Most Python processes of a job import it, on any version.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from hostprep.protocol.variables import CONFIG_FILE, SAVED_FILE, SIGTERM_FILE, STATE_DIR_VARIABLE

_loaded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def was_loaded(weight: Any) -> bool:
    """By load_state_dict() or from_pretrained(), and so not drawn at random."""
    return _loaded.get(id(weight)) is weight or getattr(weight, "_is_hf_initialized", False)


def observe_loading(module: Any) -> None:
    original = module.Module.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: Any, state_dict: Any, *more: Any, **named: Any) -> Any:
        result = original(self, state_dict, *more, **named)
        _loaded.update({id(weight): weight for name, weight in self.named_parameters() if name in state_dict})
        return result

    module.Module.load_state_dict = load_state_dict


def observe_copying(module: Any) -> None:
    original = module.Parameter.__deepcopy__

    @functools.wraps(original)
    def deepcopy(self: Any, memo: Any) -> Any:
        copy = original(self, memo)
        if was_loaded(self):
            _loaded[id(copy)] = copy
        return copy

    module.Parameter.__deepcopy__ = deepcopy


def observe_torch_save(module: Any) -> None:
    module.save = _noting_target(module.save, "f")


def observe_safetensors_save(module: Any) -> None:
    module.save_file = _noting_target(module.save_file, "filename")


def _noting_target(original: Callable[..., Any], keyword: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def save(*positional: Any, **named: Any) -> Any:
        target = positional[1] if len(positional) > 1 else named.get(keyword)
        path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
        if isinstance(path, (str, os.PathLike)):
            _append(SAVED_FILE, os.fsencode(f"{os.getpid()} {os.path.abspath(path)}\0"))
        return original(*positional, **named)

    return save


class _SigtermHandler:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self._pid = os.getpid()

    def __call__(self, *arguments: Any) -> Any:
        if os.getpid() == self._pid and _is_the_script():
            _append(SIGTERM_FILE, b"")
        return self.handler(*arguments)


def observe_sigterm(module: Any) -> None:
    """A script that answers SIGTERM with exit status 0 looks just like one that has finished."""
    set_handler, get_handler = module.signal, module.getsignal

    def unwrapped(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _SigtermHandler) else handler

    @functools.wraps(set_handler)
    def signal(signalnum: int, handler: Any) -> Any:
        if signalnum == module.SIGTERM and callable(handler):
            handler = _SigtermHandler(handler)
        return unwrapped(set_handler(signalnum, handler))

    module.signal = signal
    module.getsignal = functools.wraps(get_handler)(lambda signalnum: unwrapped(get_handler(signalnum)))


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


def _append(name: str, data: bytes) -> None:
    folder = os.environ.get(STATE_DIR_VARIABLE)
    if folder:
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "ab") as file:
            file.write(data)
