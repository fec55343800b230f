"""The masks of torch's pruning, which ModelPruning leaves out of a checkpoint and a new model lacks."""

from __future__ import annotations

from typing import Any

from torch.nn.utils import prune


def masks(module: Any) -> dict[str, Any]:
    """By the name that the weight had before it was pruned."""
    return {name: module.get_buffer(f"{name}_mask").bool().cpu() for name in _pruned_names(module)}


def rename_for(module: Any, weights: dict[str, Any], saved_masks: dict[str, Any]) -> None:
    """Gives the saved weights the names that the module has now."""
    pruned = _pruned_names(module)
    for name, mask in saved_masks.items():
        weights.pop(f"{name}_mask", None)
        if f"{name}_orig" in weights:
            weights[name] = weights.pop(f"{name}_orig")
        if name in pruned and name in weights:
            weights.update({f"{name}_orig": weights.pop(name), f"{name}_mask": mask})


def restore(module: Any, saved_masks: dict[str, Any]) -> None:
    """Only once the optimizers are made, since pruning changes the names and the order of the weights."""
    unpruned = dict(module.named_parameters(remove_duplicate=False))
    for name, mask in saved_masks.items():
        if name in unpruned:
            layer, _, own_name = name.rpartition(".")
            prune.custom_from_mask(module.get_submodule(layer), own_name, mask.to(unpruned[name].device))


def _pruned_names(module: Any) -> list[str]:
    return [
        f"{name}.{hook._tensor_name}".lstrip(".")
        for name, layer in module.named_modules()
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    ]
