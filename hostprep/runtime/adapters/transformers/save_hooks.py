"""What the script's own code does at a save, as far as the names in that code tell.

An extra save must not change the run, so it leaves `on_save` out. But a callback that keeps its state in the
checkpoint has to write that, or a resume would lack it.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_LIBRARIES = ("transformers", "trl", "builtins", __name__.partition(".")[0])
_OF_A_STEP = frozenset(
    ("on_step_begin", "on_step_end", "on_substep_end", "on_optimizer_step", "on_pre_optimizer_step")
)
_STORES = frozenset(("state_dict", "save", "save_file", "savez", "dump"))
_LOADS = frozenset(("load_state_dict", "load", "load_file", "loads", "read_text"))
_DELETES = frozenset(("rmtree", "unlink", "remove"))
_LISTS = frozenset(
    ("glob", "iglob", "listdir", "scandir", "iterdir", "sort_checkpoints", "_sorted_checkpoints")
)


def keeps_state(callback: Any) -> bool:
    methods = _own_methods(callback)
    others = (method for name, method in methods.items() if name != "on_save")
    stores_what_steps_change = _OF_A_STEP & methods.keys() and _STORES & _names_in(methods.values())
    return "on_save" in methods and bool(stores_what_steps_change or _LOADS & _names_in(others))


def own_pruner(trainer: Any) -> str:
    """The class that deletes checkpoints by a listing of their folder, which would count extra ones too."""
    for owner in (trainer, *trainer.callback_handler.callbacks):
        names = _names_in(_own_methods(owner).values())
        if "rotate_checkpoints" in names or (names & _DELETES and names & _LISTS):
            return type(owner).__name__
    return ""


def _own_methods(owner: Any) -> dict[str, Any]:
    classes = (
        each for each in reversed(type(owner).__mro__) if each.__module__.partition(".")[0] not in _LIBRARIES
    )
    found = {
        name: getattr(value, "__func__", value) for each in classes for name, value in vars(each).items()
    }
    return {name: value for name, value in found.items() if inspect.isfunction(value)}


def _names_in(functions: Iterable[Any]) -> set[str]:
    """With those in the functions that they call by name."""
    names: set[str] = set()
    waiting, seen = list(functions), set()
    while waiting:
        if (function := waiting.pop()) not in seen:
            seen.add(function)
            own = set(_names_of(function.__code__))
            names |= own
            called = filter(inspect.isfunction, map(function.__globals__.get, own))
            waiting += (each for each in called if "-packages/" not in each.__code__.co_filename)
    return names


def _names_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_of(inner)
