"""The weights that hooks give an optimizer as it trains, for layers that they thaw."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.torch.hyperparameters import optimizer_class


def note_as_made(trainer: Any) -> None:
    trainer.hostprep_groups = _describe(trainer)


def changes(trainer: Any) -> list[dict[str, Any]]:
    """Each optimizer's class and the names of its weights, unless all are still as they were made."""
    now = _describe(trainer)
    return [] if now == trainer.hostprep_groups else now


def restore(trainer: Any, saved: list[dict[str, Any]]) -> None:
    """The groups' settings come with the optimizer's state."""
    was, now = (", ".join(each["class"] for each in it) for it in (saved, trainer.hostprep_groups))
    if saved and was != now:
        raise RefusalError(
            f"a hook had replaced the optimizers with {was}, and configure_optimizers makes {now}. Train "
            "with each in a fit() of its own, and restart the job with --from-step 0.",
            "cannot-resume",
        )
    weights = _weights(trainer)
    for optimizer, described in zip(trainer.optimizers, saved):
        if all(name in weights for names in described["groups"] for name in names):
            groups = [[weights[name] for name in names] for names in described["groups"]]
            for group, params in zip(optimizer.param_groups, groups):
                group["params"] = params
            for params in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": params})


@contextlib.contextmanager
def only_first(optimizers: list[Any], counts: list[int]) -> Iterator[None]:
    """Inside, each optimizer has only that many groups."""
    added = [optimizer.param_groups[count:] for optimizer, count in zip(optimizers, counts)]
    for optimizer, count in zip(optimizers, counts):
        del optimizer.param_groups[count:]
    yield
    for optimizer, groups in zip(optimizers, added):
        optimizer.param_groups.extend(groups)


def _describe(trainer: Any) -> list[dict[str, Any]]:
    names = {id(weight): name for name, weight in _weights(trainer).items()}
    return [
        {
            "class": optimizer_class(optimizer),
            "groups": [[names.get(id(it)) for it in group["params"]] for group in optimizer.param_groups],
        }
        for optimizer in trainer.optimizers
    ]


def _weights(trainer: Any) -> dict[str, Any]:
    """By names that pruning does not change."""
    return {name.removesuffix("_orig"): it for name, it in trainer.lightning_module.named_parameters()}
