"""Copies the tensors of a torch.save() or of safetensors' save_file() to a buffer, to be written later.

Everything else in the object is pickled at once, by torch's own code, so the file has the same bytes as
that of a blocking save. For a call that is not recognised, each function returns None and has done nothing.
"""

from __future__ import annotations

import io
import itertools
import mmap
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from hostprep.runtime.background.writes import Writes

_LEAST_BYTES = 2**16  # of tensors; a smaller file is written at once
_ALIGNMENT = 64
_DEVICES = ("cpu", "cuda")  # which is also ROCm's name


@dataclass
class StagedArchive:
    buffer: mmap.mmap
    records: list[tuple[str, Any, int]]  # as torch hands them to its zip writer
    dtypes: dict[str, Any]  # of the storages, by their keys

    def write(self, target: Any) -> None:
        """To a path, or an open file."""
        with torch.serialization._open_zipfile_writer(target) as archive:
            for record in self.records:
                archive.write_record(*record)

    def load(self) -> Any:
        """The object as the file will have it, with tensors that lie in the buffer."""
        contents, dtypes = {name: content for name, content, _ in self.records}, self.dtypes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, saved: Any) -> Any:
                return _typed(contents[f"data/{saved[2]}"], dtypes[saved[2]])

        return Unpickler(io.BytesIO(contents["data.pkl"])).load()


def stage_archive(writes: Writes, saved: Any, **options: Any) -> StagedArchive | None:
    protocol = options.pop("pickle_protocol", torch.serialization.DEFAULT_PROTOCOL)
    if not options.pop("_use_new_zipfile_serialization", True) or options:
        return None
    try:
        records, sources, dtypes = _pickled(saved, protocol)
    except Exception:  # torch.save() will say what is wrong, if anything is
        return None
    if (staged := _copied(writes, [_bytes_of(each) for each in sources.values()])) is None:
        return None
    copies = {f"data/{key}": copy.untyped_storage() for key, copy in zip(sources, staged[1])}
    records = [
        (name, copies[name], copies[name].nbytes()) if name in copies else (name, *rest)
        for name, *rest in records
    ]
    return StagedArchive(staged[0], records, dtypes)


def stage_tensors(writes: Writes, tensors: Any) -> tuple[mmap.mmap, dict[str, Any]] | None:
    if not (isinstance(tensors, dict) and all(map(_is_plain, tensors.values()))):
        return None
    spans = sorted((str(each.device), each.data_ptr(), each.nbytes) for each in tensors.values())
    if any(one[0] == other[0] and one[1] + one[2] > other[1] for one, other in zip(spans, spans[1:])):
        return None  # safetensors refuses tensors that overlap
    if (
        staged := _copied(writes, [each.detach().reshape(-1).view(torch.uint8) for each in tensors.values()])
    ) is None:
        return None
    pairs = zip(tensors.items(), staged[1])
    return staged[0], {name: copy.view(like.dtype).view(like.shape) for (name, like), copy in pairs}


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and value.device.type in _DEVICES
        and value.is_contiguous()
        and value.numel() > 0
        and not (value.is_quantized or value.is_conj() or value.is_neg())
        and value.reshape(-1).stride() == (1,)
    )


def _pickled(saved: Any, protocol: int) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """torch gets an empty storage in the place of each real one, or it would copy that from its GPU."""
    records: list[Any] = []
    sources: dict[str, Any] = {}
    dtypes: dict[str, Any] = {}
    empties: dict[int, Any] = {}

    def identify(torchs: Callable[[Any], Any], value: Any) -> Any:
        if not isinstance(value, (torch.storage.TypedStorage, torch.UntypedStorage)):
            return None
        is_typed = isinstance(value, torch.storage.TypedStorage)
        storage, dtype = (value._untyped_storage, value.dtype) if is_typed else (value, torch.uint8)
        empty = empties.setdefault(storage._cdata, torch.UntypedStorage(0))
        word, kind, key, _, _ = torchs(_typed(empty, dtype) if is_typed else empty)
        is_allocated = storage.data_ptr() or not storage.nbytes()
        if storage.device.type not in _DEVICES or not is_allocated or dtypes.setdefault(key, dtype) != dtype:
            raise ValueError("this storage cannot be copied to a buffer")
        sources[key] = storage
        return (
            word,
            kind,
            key,
            torch.serialization.location_tag(storage),
            value._size() if is_typed else storage.nbytes(),
        )

    class TorchsPickler:
        """torch subclasses this or sets the attribute, to supply `persistent_id`."""

        persistent_id: Callable[[Any], Any]

        def __init__(self, file: Any, protocol: int) -> None:
            self._file = file

        def dump(self, value: Any) -> None:
            torchs = self.persistent_id
            pickler = type(
                "Pickler", (pickle.Pickler,), {"persistent_id": lambda _, each: identify(torchs, each)}
            )
            pickler(self._file, protocol).dump(value)

    archive = SimpleNamespace(write_record=lambda *record: records.append(record))
    torch.serialization._save(saved, archive, SimpleNamespace(Pickler=TorchsPickler), protocol, False)
    if {name for name, content, _ in records if isinstance(content, torch.UntypedStorage)} != {
        f"data/{key}" for key in sources
    }:
        raise ValueError("this torch lays its archives out in another way")
    return records, sources, dtypes


def _copied(writes: Writes, sources: list[Any]) -> tuple[mmap.mmap, list[Any]] | None:
    """Each source is a flat tensor of bytes. Each copy has a storage of its own, within the one buffer."""
    *offsets, size = itertools.accumulate(
        (-(-len(each) // _ALIGNMENT) * _ALIGNMENT for each in sources), initial=0
    )
    if size < _LEAST_BYTES or (buffer := writes.buffer(size)) is None:
        return None
    copies = [
        torch.frombuffer(buffer, dtype=torch.uint8, count=len(source), offset=offset).copy_(source)
        if len(source)
        else torch.empty(0, dtype=torch.uint8, device="cpu")
        for source, offset in zip(sources, offsets)
    ]
    return buffer, copies


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _typed(storage: Any, dtype: Any) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
