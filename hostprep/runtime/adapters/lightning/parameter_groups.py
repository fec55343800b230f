"""The parameter groups that hooks add to an optimizer as it trains, for layers that they thaw."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def names(trainer: Any) -> list[list[list[str | None]]]:
    """Of the weights in each group of each optimizer. None is a weight that the module does not hold."""
    known = {id(weight): name for name, weight in trainer.lightning_module.named_parameters()}
    return [
        [[known.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


def add_missing(trainer: Any, saved_names: list[list[list[str | None]]]) -> None:
    """Their settings come with the optimizer's state."""
    weights = dict(trainer.lightning_module.named_parameters())
    for optimizer, groups in zip(trainer.optimizers, saved_names):
        for group in groups[len(optimizer.param_groups) :]:
            if all(name in weights for name in group):
                optimizer.add_param_group({"params": [weights[name] for name in group]})


@contextlib.contextmanager
def none_added(optimizers: list[Any]) -> Iterator[None]:
    """For a hook that runs again when its groups are there already."""
    base: Any = torch.optim.Optimizer
    original = base.add_param_group

    # On the class, since a hook may hold Lightning's wrapper, which shares only the list of groups.
    def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
        if not any(optimizer.param_groups is each.param_groups for each in optimizers):
            original(optimizer, param_group)

    base.add_param_group = add_param_group
    try:
        yield
    finally:
        base.add_param_group = original


@contextlib.contextmanager
def only_first(optimizers: list[Any], counts: list[int]) -> Iterator[None]:
    """Inside, each optimizer has only that many groups."""
    added = [optimizer.param_groups[count:] for optimizer, count in zip(optimizers, counts)]
    for optimizer, count in zip(optimizers, counts):
        del optimizer.param_groups[count:]
    yield
    for optimizer, groups in zip(optimizers, added):
        optimizer.param_groups.extend(groups)
