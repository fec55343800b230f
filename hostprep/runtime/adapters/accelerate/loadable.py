"""Lets torch.load() read what older releases of accelerate and transformers save, and then ask it for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy
import torch

_BEFORE_TORCHS_OWN = 9  # whose priorities begin at 10


@contextlib.contextmanager
def loadable_state() -> Iterator[None]:
    _accept_numbered_cpus()
    with _numpy_state_allowed():
        yield


@functools.cache
def _accept_numbered_cpus() -> None:
    """Each of several CPU ranks has the device cpu:0, which torch does not take as a map_location."""

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, restore)


def _numpy_state_allowed() -> contextlib.AbstractContextManager[Any]:
    """From torch 2.6 on it is refused. accelerate then goes on in silence, with other random numbers."""
    if not hasattr(torch.serialization, "safe_globals"):
        return contextlib.nullcontext()
    words = numpy.zeros(1, numpy.uint32)
    needed = [words.__reduce__()[0], numpy.ndarray, numpy.dtype, type(words.dtype)]
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in needed if each not in allowed])  # type: ignore[no-any-return]
