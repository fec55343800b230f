"""What tells one model from another: its shapes, and a short digest of each tensor."""

import hashlib
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from hostprep.runtime.observers import was_loaded

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# From a tensor's beginning, where a vocabulary that has grown has no random rows.
_VALUES_DIGESTED = 1024
_MOST_RECORDED = 48


def named_weights(models: list[Any]) -> dict[str, Any]:
    """By names that are the same under any wrapper."""
    return {
        (f"{index}:" if index else "") + _WRAPPERS.sub("", name): weight
        for index, model in enumerate(models)
        for name, weight in model.named_parameters()
        if not torch.nn.parameter.is_lazy(weight)
    }


def shapes_text(weights: dict[str, Any]) -> str:
    shapes = {name: torch.Size(getattr(weight, "ds_shape", weight.shape)) for name, weight in weights.items()}
    listed = repr(sorted((name, tuple(shape)) for name, shape in shapes.items()))
    count = sum(shape.numel() for shape in shapes.values())
    return (
        f"{count:,} parameters in {len(shapes)} tensors ({hashlib.sha256(listed.encode()).hexdigest()[:8]})"
    )


def digests(weights: dict[str, Any], names: Iterable[str] | None = None) -> dict[str, str]:
    """Of those whose first values this rank holds. See `run_record.is_same_tensor` for their form."""
    found = {}
    for name in weights if names is None else weights.keys() & names:
        if (first := _first_values(weights[name])) is not None:
            values = first.to("cpu", torch.bfloat16).float()
            kind = "h" if first.dtype == torch.float16 else "b"
            found[name] = f"{kind}{_digest(values)}/{_digest(values.signbit())}"
    return found


def _first_values(weight: Any) -> Any:
    if hasattr(weight, "to_local") or hasattr(weight, "_fsdp_flattened"):
        return None
    held, count = weight, min(getattr(weight, "ds_numel", weight.numel()), _VALUES_DIGESTED)
    if hasattr(weight, "ds_id"):  # ZeRO-3 gives the first rank the beginning of each tensor
        held = weight.ds_tensor if torch.distributed.get_rank() == 0 else None
    if held is None or held.is_meta or not held.is_floating_point() or not 0 < count <= held.numel():
        return None
    return held.data.reshape(-1)[:count]


def _digest(values: Any) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:10]


def layer_settings(models: list[Any]) -> dict[str, str]:
    """What layers without weights are set to."""
    layers = [layer for model in models for layer in model.modules()]
    rates = {f"{layer.p:g}" for layer in layers if type(layer).__module__ == "torch.nn.modules.dropout"}
    kinds = {
        type(layer).__name__ for layer in layers if type(layer).__module__ == "torch.nn.modules.activation"
    }
    return {"dropout": ", ".join(sorted(rates)) or "none", "activations": ", ".join(sorted(kinds)) or "none"}


def loaded_digests(weights: dict[str, Any], current: dict[str, str]) -> dict[str, str]:
    return spread({name: digest for name, digest in current.items() if was_loaded(weights[name])})


def inherited_digests(current: dict[str, str], trained: Collection[str]) -> dict[str, str]:
    """Of the tensors that are just as an earlier stage left them."""
    return spread({name: digest for name, digest in current.items() if digest in trained})


def spread(found: dict[str, str]) -> dict[str, str]:
    """A few, evenly from the first to the last."""
    names = list(found)
    picks = (names[at * (len(names) - 1) // (_MOST_RECORDED - 1)] for at in range(_MOST_RECORDED) if names)
    return {name: found[name] for name in picks}


def count_not_finite(weights: dict[str, Any], device: Any) -> Any:
    """How many of the trained tensors hold a NaN or an infinity, in this rank's part of them."""
    count = torch.zeros((), device=device)
    for weight in weights.values():
        local = getattr(weight, "ds_tensor", weight)
        local = local.to_local() if hasattr(local, "to_local") else local
        if weight.requires_grad and not local.is_meta:
            count += (~local.detach().isfinite().all()).to(device)
    return count
