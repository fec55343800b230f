"""A model's safetensors files, read by their headers and a band of bytes at a time."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostprep.errors import HostprepError, InputError

INDEX = "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit
_AGAIN = "Download it again."


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: list[int]
    path: Path
    start: int  # in the file
    size: int  # bytes

    def read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(self.start + offset)
            data = stream.read(size)
        if len(data) != size:
            raise HostprepError(f"{self.path} has been cut short since the conversion began", _AGAIN)
        return data


def tensors_in(path: Path) -> list[Tensor]:
    """In the order in which they lie."""
    try:
        with path.open("rb") as stream:
            start, total = stream.read(8), os.fstat(stream.fileno()).st_size
            if start == b"version ":
                raise InputError(f"{path} is a Git LFS pointer", "Run `git lfs pull` in its folder.")
            length = int.from_bytes(start, "little")
            header = json.loads(stream.read(min(length, _LONGEST_HEADER, total)))
        header.pop("__metadata__", None)
        tensors = [_tensor(name, entry, path, 8 + length) for name, entry in header.items()]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "Is the download complete?") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path} is not a safetensors file", _AGAIN) from None
    if (wanted := max((tensor.start + tensor.size for tensor in tensors), default=total)) != total:
        raise InputError(f"{path} has {total} bytes, and its header calls for {wanted}", _AGAIN)
    return sorted(tensors, key=lambda tensor: tensor.start)


def _tensor(name: str, entry: dict[str, Any], path: Path, data_start: int) -> Tensor:
    begin, end = entry["data_offsets"]
    shape, dtype = list(entry["shape"]), str(entry["dtype"])
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end - begin)):
        raise ValueError(name)
    if dtype.startswith("F8") and math.prod(shape) != end - begin:
        raise ValueError(name)
    return Tensor(name, dtype, shape, path, data_start + begin, end - begin)


def header_for(tensors: list[Tensor]) -> bytes:
    """Of a file that has these tensors one after another."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
