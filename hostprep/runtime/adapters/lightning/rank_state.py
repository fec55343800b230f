"""What a rank holds besides Lightning's checkpoint: random numbers, running metrics, and modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hostprep.runtime.adapters.lightning.hooks import wrapped
from hostprep.runtime.adapters.lightning.launch import is_a
from hostprep.runtime.adapters.lightning.storage import has_own_format
from hostprep.runtime.adapters.torch import random_state

_SUMS = ("value", "cumulated_batch_size")
_MOST_GATHERED_VALUES = 2**24


def random_numbers(trainer: Any) -> dict[str, Any]:
    return random_state.capture(_generators(trainer))


def restore_random_numbers(trainer: Any, captured: dict[str, Any]) -> None:
    random_state.restore(_generators(trainer), captured)


def capture(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    return {
        "random": random_numbers(trainer),
        "callback_metrics": dict(trainer._logger_connector._callback_metrics),
        "logged": {
            key: {name: getattr(logged, name).detach().clone() for name in _SUMS if hasattr(logged, name)}
            for key, logged in trainer.fit_loop.epoch_loop._results.items()
            if logged.is_tensor and logged.meta.on_epoch and not logged.has_reset
        },
        "metrics": {
            name: {key: moved(getattr(metric, key), "cpu") for key in (*metric._defaults, "_update_count")}
            for name, metric in _metrics(module)
        },
        "lists": _gathered_lists(trainer),
        "is_training": {name: layer.training for name, layer in module.named_modules()},
        "is_trained": {name: weight.requires_grad for name, weight in module.named_parameters()},
    }


def note_empty_lists(trainer: Any) -> None:
    """A module gathers the outputs of its steps in those, for on_train_epoch_end."""
    attributes = vars(trainer.lightning_module).items()
    trainer.hostprep_lists = [name for name, value in attributes if type(value) is list and not value]


def gradients(trainer: Any) -> dict[str, Any]:
    """Under manual optimization, one optimizer may still be gathering them when another has stepped."""
    module = trainer.lightning_module
    if module.automatic_optimization or has_own_format(trainer.strategy):
        return {}
    return {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}


def restore(trainer: Any, state: dict[str, Any], has_same_layers: bool) -> None:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    trainer.callback_metrics.update(moved(state["callback_metrics"], device))
    for name, metric in _metrics(module):
        for key, value in state["metrics"].get(name, {}).items():
            setattr(metric, key, moved(value, metric.device))
    for name, (values, is_on_device) in state["lists"].items():
        if getattr(module, name, None) == []:
            getattr(module, name).extend(moved(values, device if is_on_device else "cpu"))
    if has_same_layers and not has_own_format(trainer.strategy):
        # A hook of an earlier epoch may have frozen or thawed some.
        for name, layer in module.named_modules():
            layer.training = state["is_training"].get(name, layer.training)
        for name, weight in module.named_parameters():
            weight.requires_grad_(state["is_trained"].get(name, weight.requires_grad))
            if name in state["gradients"]:
                weight.grad = state["gradients"][name].to(weight)
    restore_random_numbers(trainer, state["random"])


def logging_on(trainer: Any, state: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, what self.log() averages over the epoch includes the batches before the checkpoint."""
    results, sums = trainer.fit_loop.epoch_loop._results, dict(state["logged"])

    def update_metrics(original: Any, key: str, value: Any, batch_size: int) -> None:
        for name, earlier in sums.pop(key, {}).items():
            setattr(results[key], name, earlier.to(value.device))
        original(key, value, batch_size)

    return wrapped(results, update_metrics=update_metrics)


def _gathered_lists(trainer: Any) -> dict[str, Any]:
    found = {}
    for name in trainer.hostprep_lists:
        values = getattr(trainer.lightning_module, name, None)
        leaves = list(_leaves(values))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_plain = len(tensors) + sum(type(leaf) in (bool, int, float, str) for leaf in leaves) == len(leaves)
        if leaves and is_plain and sum(each.numel() for each in tensors) <= _MOST_GATHERED_VALUES:
            found[name] = [moved(values, "cpu"), any(not each.is_cpu for each in tensors)]
    return found


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, list, tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _generators(trainer: Any) -> dict[str, Any]:
    generators, device = random_state.of_process(), trainer.strategy.root_device
    if device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[device.index or 0]
    return generators


def _metrics(module: Any) -> list[tuple[str, Any]]:
    """Those of torchmetrics, which leave their sums out of a checkpoint."""
    found = module.named_modules()
    return [(name, each) for name, each in found if is_a(each, "Metric") and hasattr(each, "_defaults")]


def moved(value: Any, device: Any) -> Any:
    if isinstance(value, dict):
        return {key: moved(each, device) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(each, device) for each in value)
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value
