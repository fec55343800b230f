"""Whether the job's libraries are the ones that the runtime's hooks were written for."""

from __future__ import annotations

import contextlib
import inspect
from importlib import metadata
from typing import Optional

from hostprep.runtime.reporter import this_rank
from hostprep.runtime.versions import is_tested, tested_requirement

# By name, the arguments that a hook depends on. None where it passes on whatever it gets.
Methods = dict[str, Optional[tuple[str, ...]]]


def warn_if_untested(*packages: str, for_recipe: bool = False) -> None:
    what = "the recipe" if for_recipe else "hostprep"
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):  # a bare checkout on the path
            if not is_tested(package, version := metadata.version(package), for_recipe):
                this_rank().warn_once(
                    f"{what} is not tested with {package} {version}. Try a stop and a resume before a "
                    f"long run, or install '{tested_requirement(package)}'."
                )


def mismatch(owner: type, methods: Methods) -> str | None:
    """What keeps these methods of a class from being hooked, if anything."""
    for name, arguments in methods.items():
        if not callable(method := getattr(owner, name, None)):
            return f"{owner.__name__} has no {name}()"
        if arguments is not None and not _takes(inspect.signature(method), arguments):
            return f"{owner.__name__}.{name}() does not take ({', '.join(arguments)})"
    return None


def _takes(signature: inspect.Signature, names: tuple[str, ...]) -> bool:
    """These in this order, and needs no others. Someone else's wrapper may take them as *args."""
    try:
        bound = signature.bind(None, *names)
    except TypeError:
        return False
    return all(name == given for name, given in bound.arguments.items() if isinstance(given, str))
