"""Notes where any script saves and which weights it loads. Nothing here changes what the script does.

It is imported while torch itself is, on any version of Python.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from hostprep.protocol.variables import SAVED_FILE
from hostprep.runtime.adapters.patching import append_to_state, patch

_loaded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def was_loaded(weight: Any) -> bool:
    """By load_state_dict() or from_pretrained(), and so not drawn at random."""
    return _loaded.get(id(weight)) is weight or getattr(weight, "_is_hf_initialized", False)


def observe_loading(module: Any) -> None:
    @patch(module.Module, "load_state_dict")
    def load_state_dict(original: Any, self: Any, state_dict: Any, *more: Any, **named: Any) -> Any:
        result = original(self, state_dict, *more, **named)
        _loaded.update({id(weight): weight for name, weight in self.named_parameters() if name in state_dict})
        return result


def observe_copying(module: Any) -> None:
    @patch(module.Parameter, "__deepcopy__")
    def deepcopy(original: Any, self: Any, memo: Any) -> Any:
        copy = original(self, memo)
        if was_loaded(self):
            _loaded[id(copy)] = copy
        return copy


def observe_save(module: Any, name: str = "save", keyword: str = "f") -> None:
    @patch(module, name)
    def save(original: Any, *positional: Any, **named: Any) -> Any:
        target = positional[1] if len(positional) > 1 else named.get(keyword)
        path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
        if isinstance(path, (str, os.PathLike)):
            append_to_state(SAVED_FILE, os.fsencode(f"{os.getpid()} {os.path.abspath(path)}\0"))
        return original(*positional, **named)


def observe_safetensors_save(module: Any) -> None:
    observe_save(module, "save_file", "filename")
