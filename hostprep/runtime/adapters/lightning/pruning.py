"""The masks of torch's pruning, which ModelPruning leaves out of a checkpoint and a new model lacks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import prune

from hostprep.runtime.adapters.lightning.launch import is_a


def masks(module: Any) -> dict[str, Any]:
    """By the name that the weight had before it was pruned."""
    return {name: module.get_buffer(f"{name}_mask").bool().cpu() for name in _pruned_names(module)}


def masked_values(trainer: Any, masks: dict[str, Any]) -> dict[str, Any]:
    """What the masks hide, which ModelPruning saves as zeros."""
    if not _callbacks(trainer):
        return {}
    weight = trainer.lightning_module.get_parameter
    return {name: weight(f"{name}_orig").data.cpu()[~mask] for name, mask in masks.items()}


def restore_masked_values(module: Any, saved_masks: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, values in saved.items():
        weight = module.get_parameter(f"{name}_orig").data
        weight[~saved_masks[name].to(weight.device)] = values.to(weight)


def rename_for(module: Any, weights: dict[str, Any], saved_masks: dict[str, Any]) -> None:
    """Gives the saved weights the names that the module has now."""
    pruned = _pruned_names(module)
    for name in {*pruned, *saved_masks}:
        weights.pop(f"{name}_mask", None)
        if f"{name}_orig" in weights:
            weights[name] = weights.pop(f"{name}_orig")
        if name in pruned and name in weights:
            mask = saved_masks[name] if name in saved_masks else torch.ones_like(weights[name])
            weights.update({f"{name}_orig": weights.pop(name), f"{name}_mask": mask})


def add_masks(module: Any, saved_masks: dict[str, Any]) -> None:
    """Only once the optimizers are made, since pruning changes the names and the order of the weights."""
    unpruned = dict(module.named_parameters(remove_duplicate=False))
    for name, mask in saved_masks.items():
        if name in unpruned:
            layer, _, own_name = name.rpartition(".")
            prune.custom_from_mask(module.get_submodule(layer), own_name, mask.to(unpruned[name].device))


def remove_other_masks(module: Any, saved_masks: dict[str, Any]) -> None:
    """A model may be pruned as it is made, and a hook may have made that permanent."""
    for name in set(_pruned_names(module)) - saved_masks.keys():
        layer, _, own_name = name.rpartition(".")
        prune.remove(module.get_submodule(layer), own_name)


def initial_weights(trainer: Any) -> list[Any]:
    """Those that ModelPruning goes back to. None for one that, on the CPU, it has made the trained weight."""
    return [
        None if initial.data_ptr() == trained.data_ptr() else initial.data
        for initial, trained in _lottery_tickets(trainer)
    ]


def restore_initial_weights(trainer: Any, saved: list[Any]) -> None:
    for (initial, trained), values in zip(_lottery_tickets(trainer), saved):
        initial.data = trained.data if values is None else values


def _callbacks(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelPruning")]


def _lottery_tickets(trainer: Any) -> Iterator[tuple[Any, Any]]:
    for callback in _callbacks(trainer):
        for original in (callback._original_layers or {}).values():
            for index, name in original["names"]:
                layer = callback._parameters_to_prune[index][0]
                trained = getattr(layer, f"{name}_orig", getattr(layer, name))
                yield getattr(original["data"], name), trained


def _pruned_names(module: Any) -> list[str]:
    return [
        f"{name}.{hook._tensor_name}".lstrip(".")
        for name, layer in module.named_modules()
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    ]
