"""The learning rate and schedule that a script has set up, which loading a checkpoint would overwrite."""

from __future__ import annotations

import copy
import hashlib
import itertools
import warnings
from types import SimpleNamespace
from typing import Any

from hostprep.runtime.run.record import GROUPS, OF_OPTIMIZER, SCHEDULE_LENGTH, SCHEDULE_VALUES

RATES = f"{OF_OPTIMIZER}learning rate"
DECAYS = f"{OF_OPTIMIZER}weight decay"
SCHEDULER = "scheduler"
_OTHERS = ("betas", "eps", "momentum", "dampening", "alpha")
_BOUNDS = ("max_lr", "min_lr", "max_momentum", "base_momentum")
_GROUP_KEYS = ("lr", "initial_lr", "weight_decay", *_BOUNDS, *_OTHERS)
_COUNTERS = ("last_epoch", "last_batch_iteration")
_CURVE_POINTS = 16


class Hyperparameters:
    """Make it before the checkpoint is loaded."""

    def __init__(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        self._optimizers = optimizers
        self._schedulers = [getattr(each, "scheduler", each) for each in schedulers]
        self._groups = self._current_groups()
        self._states = [copy.deepcopy(each.state_dict()) for each in self._schedulers]
        self._as_made = list(map(_unaffected_by_loading, self._schedulers))

    def settings(self, steps: int, counts: list[int] | None = None) -> dict[str, str]:
        """`counts` says how often each scheduler steps, if not at every step."""
        found = _rates_and_decays(self._groups, "lr") | {GROUPS: str(len(self._groups))}
        for key in _OTHERS:
            if values := _distinct(self._groups, key):
                found[OF_OPTIMIZER + key] = values
        found[SCHEDULER] = ", ".join(type(each).__name__ for each in self._schedulers) or "none"
        if self._schedulers:
            found[SCHEDULE_LENGTH] = str(steps)
            found[SCHEDULE_VALUES] = "; ".join(
                map(_values_of, self._as_made, counts or itertools.repeat(steps))
            )
        return found

    def loaded_settings(self) -> dict[str, str]:
        """What a checkpoint without a record shows. Without a scheduler, a loop may set the rate by hand."""
        return _rates_and_decays(self._current_groups(), "initial_lr")

    def put_in_force(self, step: int | None = None, scale: float = 1) -> None:
        """The new schedule at the loaded one's step times `scale`, or at `step` if none was loaded."""
        counts = [
            step if step is not None else round((_count(each.state_dict()) - _count(state)) * scale)
            for each, state in zip(self._schedulers, self._states)
        ]
        self.put_in_force_at(counts)

    def put_in_force_at(self, counts: list[int]) -> None:
        """The new schedule, with each scheduler stepped that many times."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for group, fresh in zip(groups, self._groups):
            group.update(fresh)
        for scheduler, state, count in zip(self._schedulers, self._states, counts):
            scheduler.load_state_dict(copy.deepcopy(state))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about stepping before the optimizer
                for _ in range(0 if _follows_a_metric(scheduler) else count):
                    scheduler.step()

    @property
    def depend_on_length(self) -> bool:
        return bool(self._schedulers) and not any(map(_follows_a_metric, self._schedulers))

    def _current_groups(self) -> list[dict[str, Any]]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [{key: copy.deepcopy(group[key]) for key in _GROUP_KEYS if key in group} for group in groups]


def optimizer_class(optimizer: Any) -> str:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return type(optimizer).__name__


def _unaffected_by_loading(scheduler: Any) -> SimpleNamespace:
    values = SimpleNamespace(**vars(scheduler))
    values._schedulers = list(map(_unaffected_by_loading, getattr(scheduler, "_schedulers", ())))
    return values


def _rates_and_decays(groups: list[dict[str, Any]], last_resort: str) -> dict[str, str]:
    found = {
        RATES: _distinct(groups, "initial_lr") or _distinct(groups, last_resort),
        DECAYS: _distinct(groups, "weight_decay"),
    }
    return {name: value for name, value in found.items() if value}


def _distinct(groups: list[dict[str, Any]], key: str) -> str:
    return " and ".join(dict.fromkeys(_text(group[key]) for group in groups if group.get(key) is not None))


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_text, value))})"
    return "none" if value is None else f"{float(value):.8g}"


def _values_of(scheduler: Any, steps: int) -> str:
    values = []
    for name, value in sorted(vars(scheduler).items()):
        items = value if isinstance(value, (list, tuple)) or name == "milestones" else [value]
        is_numbers = items and all(type(item) in (int, float) for item in items)
        if is_numbers and not name.startswith("_") and name not in (*_COUNTERS, "base_lrs"):
            values.append(f"{name} {'/'.join(dict.fromkeys(map(_text, items)))}")
    if functions := getattr(scheduler, "lr_lambdas", None):
        # Closer together at the start, where the warm-up is.
        points = sorted({int((steps - 1) * (at / _CURVE_POINTS) ** 3) for at in range(_CURVE_POINTS + 1)})
        curves = {" ".join(f"{function(point):.6g}" for point in points) for function in functions}
        values.append(f"curve {hashlib.sha256(repr(sorted(curves)).encode()).hexdigest()[:8]}")
    for inner in getattr(scheduler, "_schedulers", ()):
        values.append(_values_of(inner, steps))
    return ", ".join(values)


def _count(state: dict[str, Any]) -> int:
    if "_schedulers" in state and "last_epoch" not in state:
        state = state["_schedulers"][0]
    return int(next((state[name] for name in _COUNTERS if name in state), 0))


def _follows_a_metric(scheduler: Any) -> bool:
    return hasattr(scheduler, "patience")
