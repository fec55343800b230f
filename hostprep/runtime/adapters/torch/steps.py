"""The steps of any optimizer, and between them the forward passes that tell an evaluation from a hang."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.ranks import let_gloo_settle_at_exit
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.script_watch import this_script

_LONGEST_LOOK_SECONDS = 60


def hook_optimizer(module: Any) -> None:
    @patch(module.Optimizer, "__init__")
    def init(original: Any, *positional: Any, **named: Any) -> None:
        original(*positional, **named)
        step_counter()  # only now, since its hook needs the compiler, which takes a second to import


def hook_state_dict(module: Any) -> None:
    if hasattr(module, "_init_optim_state"):
        patch(module, "_init_optim_state")(without_counting)


def without_counting(original: Any, *positional: Any, **named: Any) -> Any:
    """For a call that steps an optimizer only to give it a state."""
    with step_counter().muted():
        return original(*positional, **named)


class StepCounter:
    def __init__(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._script = script = this_script()
        self._stepped: set[int] = set()  # the optimizers of the present step, by their first weights
        self._optimizer: Callable[[], Any] = lambda: None  # the one that stepped last
        self._is_muted = self._has_run_forward = False
        script.has_optimizer, script.are_weights_finite = True, self._are_weights_finite
        script.world_size = _world_size
        register_optimizer_step_post_hook(torch.compiler.disable(self._see_optimizer))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        was_muted, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = was_muted

    def _see_optimizer(self, optimizer: Any, *_: Any) -> None:
        if not self._is_muted:
            first = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
            self.see(id(first), optimizer, lambda: _stored_step(optimizer, first))

    def see(self, key: int, optimizer: Any, stored_step: Callable[[], int]) -> None:
        if this_rank().has_session:
            return
        progress = self._script.progress
        is_first, is_new_step = not progress.has_stepped, key in self._stepped or not self._stepped
        self._stepped = {key} if is_new_step else {key, *self._stepped}
        self._optimizer = weakref.ref(optimizer)
        self._script.see_step(is_new_step, stored_step)
        if is_first and _world_size() > 1 and not torch.cuda.is_initialized():
            let_gloo_settle_at_exit()
        deadline = is_first and this_rank().channel.runtime_config().job.deadlines.get("step")
        if deadline and progress.is_reporting:
            seconds = min(deadline / 4, _LONGEST_LOOK_SECONDS)
            threading.Thread(
                target=self._look_for_life, args=(seconds,), name="hostprep-life", daemon=True
            ).start()

    def _look_for_life(self, seconds: float) -> None:
        """A hook on all modules slows each down, so it is there only while no step ends."""
        progress, hook = self._script.progress, None
        while progress.is_reporting:
            step = progress.step
            time.sleep(seconds)
            if self._has_run_forward:
                self._has_run_forward = False
                progress.see_life()
            if hook is None and progress.step == step:
                warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
                hook = torch.nn.modules.module.register_module_forward_pre_hook(self._see_forward)
            elif hook is not None and progress.step != step:
                hook = hook.remove()
        if hook is not None:
            hook.remove()

    def _see_forward(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._has_run_forward = True

    def _are_weights_finite(self) -> bool:
        optimizer = self._optimizer()
        weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
        parts = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights)
        return all(bool(part.detach().isfinite().all()) for part in parts if part.is_floating_point())


def _stored_step(optimizer: Any, weight: Any) -> int:
    with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return int(optimizer.state.get(weight)["step"])
    return 0


def _world_size() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size() if is_distributed else os.environ.get("WORLD_SIZE", "1"))


@functools.cache
def step_counter() -> StepCounter:
    return StepCounter()
