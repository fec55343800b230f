"""The version stamp on everything that hostprep stores."""

import json
from typing import Any

from hostprep.errors import HostprepError


def parse_versioned(text: str | bytes, source: str, newest: int) -> dict[str, Any]:
    """Parse a stored JSON document, refusing one that this release could misread."""
    try:
        document = json.loads(text)
    except ValueError as error:
        raise HostprepError(f"{source} is damaged: {error}", "Restore it, or move it aside.") from error
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise HostprepError(f"{source} has no format version", "Restore it, or move it aside.")
    if version > newest:
        raise HostprepError(
            f"{source} has format version {version}, and this hostprep reads up to {newest}",
            "Upgrade hostprep.",
        )
    return dict(document)
