"""`dataclass(kw_only=True)`, which a job's Python 3.9 lacks."""

import dataclasses
import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or sys.version_info >= (3, 10):
    from dataclasses import dataclass as dataclass
else:

    def _required() -> None:
        raise TypeError("a required field is missing")

    def dataclass(kind: Any = None, *, kw_only: bool = False, **options: bool) -> Any:
        """Every field gets a default, so that any may follow any. The runtime passes them all by name."""
        if kind is None:
            return functools.partial(dataclass, **options)
        for name in vars(kind).get("__annotations__", {}).keys() - vars(kind).keys():
            setattr(kind, name, dataclasses.field(default_factory=_required))
        return dataclasses.dataclass(kind, **options)
