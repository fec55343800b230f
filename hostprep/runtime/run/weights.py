"""What tells one model from another: its shapes, and a short digest of each tensor."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from hostprep.runtime.run.framework import Framework, Shard
from hostprep.runtime.run.record import MODEL, TRAINED, RunRecord, StageSetup

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# From a tensor's beginning, where a vocabulary that has grown has no random rows.
_VALUES_DIGESTED = 1024
_MOST_RECORDED = 48
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weights:
    """Those of the models as they are now, by names that are the same under any wrapper."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._named = {
            (f"{index}:" if index else "") + _WRAPPERS.sub("", name): weight
            for index, model in enumerate(framework.models())
            for name, weight in model.named_parameters()
            if not torch.nn.parameter.is_lazy(weight)
        }
        self._trained = {name for name, weight in self._named.items() if weight.requires_grad}

    def setup(self, record: RunRecord, stage_results: Collection[str]) -> StageSetup:
        """Completes the record. `stage_results` are the digests of the weights that earlier stages left."""
        digests, was_loaded = self.digests(), self._framework.was_loaded
        shapes = {MODEL: self._shapes_text(self._named), TRAINED: self._shapes_text(self._trained)}
        record.settings = shapes | record.settings
        record.loaded = _spread(digests, [name for name in digests if was_loaded(self._named[name])])
        record.inherited = _spread(digests, [name for name in digests if digests[name] in stage_results])
        return StageSetup(record, digests, self._named.keys() - self._trained)

    def digests(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """Of those whose first values this rank holds. See `record.is_same_tensor` for their form."""
        found = {}
        for name in self._named if names is None else self._named.keys() & names:
            if (first := _first_values(self._shard(name))) is not None:
                values = first.to("cpu", torch.bfloat16).float()
                kind = "h" if first.dtype == torch.float16 else "b"
                found[name] = f"{kind}{_digest(values)}/{_digest(values.signbit())}"
        return found

    def checksums(self) -> dict[tuple[Any, ...], int]:
        """Of all that this rank holds, by name and form, since FSDP may gather or free a tensor meanwhile."""
        found = {}
        for name in self._named:
            values = self._shard(name).values.data
            is_plain = type(values) is torch.Tensor and values.layout == torch.strided and not values.is_meta
            if (
                is_plain
                and (bits := _INTEGERS.get(values.element_size()))
                and values.untyped_storage().nbytes()
            ):
                # In the same width, which wraps around and needs no copy.
                found[name, values.shape, values.dtype] = int(values.view(bits).sum(dtype=bits))
        return found

    def count_not_finite(self) -> Any:
        """How many of the trained tensors hold a NaN or an infinity, in this rank's part of them."""
        count = torch.zeros((), device=self._framework.device)
        for name in self._trained:
            if not (values := self._shard(name).values).is_meta:
                count += (~_extremes(values.detach()).isfinite().all()).to(count.device)
        return count

    def _shard(self, name: str) -> Shard:
        weight = self._named[name]
        if hasattr(weight, "to_local"):
            return Shard(weight.to_local(), weight.shape, False)
        is_whole = not hasattr(weight, "_fsdp_flattened")
        return self._framework.shard_of(weight) or Shard(weight, weight.shape, is_whole)

    def _shapes_text(self, names: Iterable[str]) -> str:
        shapes = {name: self._shard(name).whole_shape for name in names}
        listed = repr(sorted((name, tuple(shape)) for name, shape in shapes.items())).encode()
        count = sum(shape.numel() for shape in shapes.values())
        return f"{count:,} parameters in {len(shapes)} tensors ({hashlib.sha256(listed).hexdigest()[:8]})"


def layer_settings(models: list[Any]) -> dict[str, str]:
    """What layers without weights are set to."""
    layers = [layer for model in models for layer in model.modules()]
    rates = {f"{layer.p:g}" for layer in layers if type(layer).__module__ == "torch.nn.modules.dropout"}
    kinds = {kind.__name__ for kind in map(type, layers) if kind.__module__ == "torch.nn.modules.activation"}
    return {"dropout": ", ".join(sorted(rates)) or "none", "activations": ", ".join(sorted(kinds)) or "none"}


def trained_bytes(models: list[Any]) -> int:
    """The least that any checkpoint holds."""
    trained = (weight for model in models for weight in model.parameters() if weight.requires_grad)
    return sum(weight.numel() * min(weight.element_size(), 2) for weight in trained)


def _extremes(values: Any) -> Any:
    """They show any NaN or infinity, and take one pass that allocates nothing."""
    is_plain = type(values) is torch.Tensor and values.layout == torch.strided and values.dtype in _FLOATS
    return torch.stack(values.aminmax()) if is_plain and values.numel() else values


def _first_values(shard: Shard) -> Any:
    held, count = shard.values, min(shard.whole_shape.numel(), _VALUES_DIGESTED)
    is_readable = shard.has_first_values and not held.is_meta and held.is_floating_point()
    return held.data.reshape(-1)[:count] if is_readable and 0 < count <= held.numel() else None


def _digest(values: Any) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:10]


def _spread(digests: dict[str, str], names: list[str]) -> dict[str, str]:
    """Those of a few names, evenly from the first to the last."""
    picks = (names[at * (len(names) - 1) // (_MOST_RECORDED - 1)] for at in range(_MOST_RECORDED) if names)
    return {name: digests[name] for name in picks}
