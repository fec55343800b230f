"""Replaces methods of a Trainer's parts for one fit(), and leaves the Trainer fit for pickling.

A data loader's workers get a pickled Trainer if they are spawned and its data module is within their reach.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hostprep.runtime.adapters.patching import overridden


def replaced(owner: Any, **methods: Callable[..., Any]) -> AbstractContextManager[None]:
    return overridden(owner, **{name: _Hook(owner, name, method) for name, method in methods.items()})


def wrapped(owner: Any, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Each gets the original as its first argument."""
    bound = {name: functools.partial(each, getattr(owner, name)) for name, each in wrappers.items()}
    return replaced(owner, **bound)


class _Hook:
    def __init__(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._owner, self._name, self._method = owner, name, method

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return self._method(*positional, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_call_original, self._owner, self._name)


def _call_original(owner: Any, name: str, /, *positional: Any, **named: Any) -> Any:
    return getattr(type(owner), name)(owner, *positional, **named)
