"""A model with block-scaled FP8 weights, and each of its tensors as BF16."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostprep.config.jsonfile import parse_json_object
from hostprep.config.textfile import read_text, suggest_file
from hostprep.errors import InputError
from hostprep.models.reading import CONFIG
from hostprep.models.shards import INDEX, Tensor, tensors_in
from hostprep.protocol.recipe_settings import quantization_of

_SCALE = "_scale_inv"
_SCALE_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E8M0": 1}
_COPIED_AT_ONCE = 16 * 2**20
_BF16_NAN = 0x7FC0


def _e4m3(code: int) -> float:
    exponent, fraction = code >> 3 & 0xF, (code & 7) / 8
    size = math.nan if code & 0x7F == 0x7F else math.ldexp(fraction + bool(exponent), max(exponent, 1) - 7)
    return -size if code & 0x80 else size


# What each byte stands for. E5M2 is the upper half of an FP16.
_VALUES = {
    "F8_E4M3": np.array([_e4m3(code) for code in range(256)], np.float32),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}


class Fp8Model:
    """All that could go wrong with it shows when it is opened, which reads only headers."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            remedy = f"{suggest_file(folder)} Get a hub model with `hf download NAME --local-dir DIR`."
            raise InputError(f"there is no folder {folder}", remedy)
        self.folder = folder
        self.config = parse_json_object(read_text(folder / CONFIG), str(folder / CONFIG))
        self._block = self._block_size()
        listed = self._listed()
        names = sorted(set(listed.values())) or ["model.safetensors"]
        self.shards = {name: tensors_in(folder / name) for name in names}
        self._tensors = {tensor.name: tensor for tensors in self.shards.values() for tensor in tensors}
        for name in listed.keys() - self._tensors.keys():
            problem = f"{INDEX} lists {name} in {listed[name]}, which does not hold it"
            raise InputError(problem, "Download both again.")
        scaled = [tensor for tensor in self._tensors.values() if tensor.dtype in _VALUES]
        if not scaled:
            raise InputError(f"{folder} has no FP8 weights", f"Remove quantization_config from its {CONFIG}.")
        self._scales = {self._scale_of(tensor).name for tensor in scaled}

    def converted(self, shard: str) -> list[Tensor]:
        """The tensors of that shard's counterpart, each still with its place in the source."""
        kept = [tensor for tensor in self.shards[shard] if tensor.name not in self._scales]
        kept = [replace(t, dtype="BF16", size=2 * t.size) if t.dtype in _VALUES else t for t in kept]
        # The widest types first, which keeps every tensor aligned.
        return sorted(kept, key=lambda tensor: -tensor.size // max(1, math.prod(tensor.shape)))

    def content(self, name: str) -> Iterator[bytes]:
        tensor = self._tensors[name]
        if tensor.dtype in _VALUES:
            return self._dequantized(tensor)
        starts = range(0, tensor.size, _COPIED_AT_ONCE)
        return (tensor.read(start, min(_COPIED_AT_ONCE, tensor.size - start)) for start in starts)

    def plain_config(self) -> dict[str, Any]:
        def plain(config: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in config.items() if key != "quantization_config"}
            return kept | dict.fromkeys(kept.keys() & {"dtype", "torch_dtype"}, "bfloat16")

        text = self.config.get("text_config")
        return plain(self.config) | ({"text_config": plain(text)} if isinstance(text, dict) else {})

    def _dequantized(self, tensor: Tensor) -> Iterator[bytes]:
        """A block has only 256 different values, so they are scaled and rounded once, and then looked up."""
        (rows, columns), (height, width) = tensor.shape[-2:], self._block
        scale = self._tensors[tensor.name + _SCALE]
        table_of_column = np.arange(columns) // width * 256
        for band, scales in enumerate(_floats(scale).reshape(-1, scale.shape[-1])):
            matrix, top = divmod(band, scale.shape[-2])
            first, count = matrix * rows + top * height, min(height, rows - top * height)
            data = tensor.read(first * columns, count * columns)
            codes = np.frombuffer(data, np.uint8).reshape(count, columns)
            yield _to_bf16(np.outer(scales, _VALUES[tensor.dtype])).take(codes + table_of_column).tobytes()

    def _block_size(self) -> list[int]:
        if (kind := quantization_of(self.config)) != "fp8":
            problem = f"quantized with {kind}" if kind else "not quantized, so there is nothing to convert"
            remedy = "to-bf16 reads block-scaled FP8, as in DeepSeek-V3."
            raise InputError(f"{self.folder} is {problem}", remedy)
        told = self.config.get("quantization_config") or self.config["text_config"]["quantization_config"]
        block = told.get("weight_block_size", [128, 128])
        if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
            raise InputError(
                f"{self.folder} is not block-scaled: its weight_block_size is {json.dumps(block)}",
                "FP8 with a scale for each tensor or row is made from a 16-bit model; take that one.",
            )
        return block

    def _listed(self) -> dict[str, str]:
        if not (path := self.folder / INDEX).exists():
            return {}
        # DeepSeek-V3's has 9 MB.
        listed = parse_json_object(read_text(path, most_bytes=2**28), str(path)).get("weight_map")
        if not (isinstance(listed, dict) and all(isinstance(name, str) for name in listed.values())):
            raise InputError(f"{path} has no weight_map from tensors to files")
        for name in set(listed.values()):
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise InputError(f"{path} names {name!r}, which is no safetensors file in its folder")
        return listed

    def _scale_of(self, tensor: Tensor) -> Tensor:
        if (scale := self._tensors.get(tensor.name + _SCALE)) is None:
            problem = f"{tensor.name} is FP8, and no shard has {tensor.name}{_SCALE}"
            raise InputError(problem, "Is the download complete?")
        blocks = [-(-side // block) for side, block in zip(tensor.shape[-2:], self._block, strict=False)]
        is_whole = scale.size > 0 and scale.size == _SCALE_BYTES.get(scale.dtype, 0) * math.prod(scale.shape)
        if len(blocks) < 2 or scale.shape != [*tensor.shape[:-2], *blocks] or not is_whole:
            raise InputError(
                f"{scale.name} is {scale.dtype} {scale.shape}, which does not suit a weight of "
                f"{tensor.shape} in blocks of {self._block}"
            )
        return scale


def _floats(scale: Tensor) -> NDArray[np.float32]:
    data = scale.read(0, scale.size)
    if scale.dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if scale.dtype == "F8_E8M0":
        exponents = np.frombuffer(data, np.uint8).astype(np.int32) - 127
        return np.ldexp(np.float32(1), exponents).astype(np.float32)
    return np.frombuffer(data, "<f4" if scale.dtype == "F32" else "<f2").astype(np.float32)


def _to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """To the nearest, and from a tie to the even one."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), _BF16_NAN, rounded).astype("<u2")
