"""Notes which weights any script loads. Nothing here changes what the script does.

It is imported while torch itself is, on any version of Python.
"""

from __future__ import annotations

import weakref
from typing import Any

from hostprep.runtime.adapters.patching import patch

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
