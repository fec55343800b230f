"""What the patches share. Most Python processes of a job import it, on any version, so it stays light."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from hostprep.protocol.variables import STATE_DIR_VARIABLE


def patch(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts the decorated function in place of `owner.name`. It gets the original as its first argument."""
    original = getattr(owner, name)

    def install(replacement: Callable[..., Any]) -> None:
        def patched(*positional: Any, **named: Any) -> Any:
            return replacement(original, *positional, **named)

        setattr(owner, name, functools.wraps(original)(patched))

    return install


@contextlib.contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Attributes of an instance or a module, even of a frozen one."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)


def append_to_state(name: str, data: bytes) -> None:
    folder = os.environ.get(STATE_DIR_VARIABLE)
    if folder:
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "ab") as file:
            file.write(data)
