"""Whether a file of weights was written to its end, as far as its format shows."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

_ZIP = b"PK\x03\x04"


def is_whole(path: Path) -> bool | None:
    """None if its format has no way to tell. Wrong bytes go unnoticed."""
    with open(path, "rb") as file:
        head = file.read(8)
        if path.suffix == ".safetensors":
            size, header_size = path.stat().st_size, int.from_bytes(head, "little")
            return 8 + header_size <= size and size - 8 - header_size == _data_size(file.read(header_size))
    if _ZIP.startswith(head[:4]):  # torch.save() writes a zip file, whose index comes last
        return zipfile.is_zipfile(path)
    return None


def is_torch_archive(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(400)
    return head.startswith(_ZIP) and b"/data.pkl" in head


def _data_size(header: bytes) -> int | None:
    try:
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        return int(max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
