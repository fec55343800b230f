"""Takes back what on_train_epoch_start does when it runs again, to things that the checkpoint has already."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from hostprep.runtime.adapters.lightning.rank_state import moved
from hostprep.runtime.adapters.lightning.storage import has_own_format


@contextlib.contextmanager
def undone(trainer: Any) -> Iterator[None]:
    """Sharded weights and optimizer states are left as the hook leaves them."""
    module = trainer.lightning_module
    weights_kept = contextlib.nullcontext() if has_own_format(trainer.strategy) else _weights_kept(trainer)
    with _optimizers_kept(trainer), _buffers_kept(module), _no_groups_added(trainer), weights_kept:
        yield


@contextlib.contextmanager
def _optimizers_kept(trainer: Any) -> Iterator[None]:
    optimizers, configs = list(trainer.optimizers), list(trainer.lr_scheduler_configs)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    values = [{key: copy.copy(value) for key, value in group.items()} for group in groups]
    states = [copy.deepcopy(config.scheduler.state_dict()) for config in configs]
    yield
    if list(trainer.optimizers) != optimizers:
        trainer.strategy.optimizers = optimizers
    trainer.strategy.lr_scheduler_configs = configs
    for group, before in zip(groups, values):
        group.update(before)
    for config, state in zip(configs, states):
        config.scheduler.load_state_dict(state)


@contextlib.contextmanager
def _buffers_kept(module: Any) -> Iterator[None]:
    buffers = {name: moved(buffer, "cpu") for name, buffer in module.named_buffers()}
    yield
    for name, buffer in module.named_buffers():
        owner, _, own_name = name.rpartition(".")
        is_saved = own_name not in module.get_submodule(owner)._non_persistent_buffers_set
        if is_saved and name in buffers and buffers[name].shape == buffer.shape:
            buffer.data.copy_(buffers[name])


@contextlib.contextmanager
def _weights_kept(trainer: Any) -> Iterator[None]:
    """With the optimizers' states. The copies take as much host memory as reading the checkpoint did."""
    states = [(each.state, {key: dict(it) for key, it in each.state.items()}) for each in trainer.optimizers]
    held = (value for _, entries in states for entry in entries.values() for value in entry.values())
    tensors = [*trainer.lightning_module.parameters(), *filter(torch.is_tensor, held)]
    copies = moved([tensor.data for tensor in tensors], "cpu")
    yield
    for tensor, before in zip(tensors, copies):
        if tensor.shape == before.shape:
            tensor.data.copy_(before)
    for state, entries in states:
        state.clear()
        state.update(entries)


@contextlib.contextmanager
def _no_groups_added(trainer: Any) -> Iterator[None]:
    """torch refuses a group that is there already."""
    base: Any = torch.optim.Optimizer
    original, loaded = base.add_param_group, [each.param_groups for each in trainer.optimizers]

    # On the class, since a hook may hold Lightning's wrapper, which shares only the list of groups.
    def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
        if not any(optimizer.param_groups is groups for groups in loaded):
            original(optimizer, param_group)

    base.add_param_group = add_param_group
    try:
        yield
    finally:
        base.add_param_group = original
