"""The version stamp on everything that hostprep stores."""

from __future__ import annotations

import inspect
import json
from typing import Any, TypeVar

from hostprep.errors import HostprepError, NewerFormatError

T = TypeVar("T")


def parse_versioned(text: str | bytes, source: str, newest: int) -> dict[str, Any]:
    """Parse a stored JSON document, refusing one that this release could misread."""
    try:
        document = json.loads(text)
    except ValueError as error:
        raise HostprepError(f"{source} is damaged: {error}", "Restore it, or move it aside.") from error
    require_known_version(document, source, newest)
    return dict(document)


def require_known_version(document: object, source: str, newest: int) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise HostprepError(f"{source} has no format version", "Restore it, or move it aside.")
    if version > newest:
        raise NewerFormatError(
            f"{source} has format version {version}, and this hostprep reads up to {newest}",
            "Upgrade hostprep.",
        )


def parse_record(kind: type[T], text: str | bytes, source: str, newest: int) -> T:
    """A later release may add fields without a new version, as long as passing over them does no harm."""
    fields, known = parse_versioned(text, source, newest), inspect.signature(kind).parameters
    try:
        return kind(**{name: value for name, value in fields.items() if name in known})
    except TypeError as error:
        raise HostprepError(f"{source} is damaged: {error}", "Restore it, or move it aside.") from error
