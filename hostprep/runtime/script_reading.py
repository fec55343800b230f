"""What the script's own classes do, as far as the names in their code tell."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_LIBRARIES = ("transformers", "trl", "lightning", "pytorch_lightning", "torch", "builtins")
_RUNTIME = __name__.partition(".")[0]


def own_methods(owner: Any) -> dict[str, Any]:
    classes = (each for each in reversed(type(owner).__mro__) if not _is_a_librarys(each))
    found = {
        name: getattr(value, "__func__", value) for each in classes for name, value in vars(each).items()
    }
    return {name: value for name, value in found.items() if inspect.isfunction(value)}


def names_in(functions: Iterable[Any]) -> set[str]:
    """With those in the functions that they call by name, also through a module or a class."""
    names: set[str] = set()
    waiting, seen = list(functions), set()
    while waiting:
        if (function := inspect.unwrap(waiting.pop())) not in seen and inspect.isfunction(function):
            seen.add(function)
            own = set(_names_of(function.__code__))
            names |= own
            called = filter(inspect.isfunction, _reachable(function.__globals__, own))
            waiting += (each for each in called if "-packages/" not in each.__code__.co_filename)
    return names


def _reachable(scope: dict[str, Any], names: set[str]) -> Iterator[Any]:
    for value in map(scope.get, names):
        yield value
        if inspect.ismodule(value) or inspect.isclass(value):
            members: Iterable[Any] = map(vars(value).get, names)
            for member in members:
                yield member.__func__ if type(member) in (classmethod, staticmethod) else member


def _is_a_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in (*_LIBRARIES, _RUNTIME)


def _names_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_of(inner)
