"""What a rank is doing, read from its Python stack. Nothing is hooked, so a step pays nothing for it."""

from __future__ import annotations

import functools
import gc
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from hostprep.protocol.heartbeat import Place

# Each is searched for in a frame's "FILE:FUNCTION", and the first that is found names the frame.
_KINDS = {
    "compiling": r"/torch/_dynamo/convert_frame|/torch/_inductor/(compile_fx|async_compile)"
    r"|/torch/utils/cpp_extension|/triton/(compiler/|runtime/autotuner)|/op_builder/",
    "collective": r"/torch/distributed/|/torch/nn/parallel/distributed|/deepspeed/comm/|runtime/ranks\.py"
    r"|/deepspeed/runtime/zero/partition_parameters\.py:wait$",
    "callback": r"/transformers/trainer_callback\.py:call_event$"
    r"|lightning(/pytorch)?/trainer/call\.py:_call_(callback|lightning)_",
    "next batch": r"/torch/utils/data/dataloader\.py:__next__$",
    "data": r"/torch/utils/data/|/accelerate/data_loader",
    "backward": r"/torch/autograd/\w+\.py:(backward|_engine_run_backward)$",
    "step's hook": r":(training_step|backward|optimizer_step)$",  # Lightning calls these as it does callbacks
    "step": r"/torch/nn/modules/module\.py:_call_impl$|/torch/optim/|/deepspeed/runtime/engine",
    # On a GPU, the loop itself waits for the kernels whenever it reads a loss.
    "loop": r"/transformers/trainer\.py:(_run_epoch|_inner_training_loop)$",
}


class Position(NamedTuple):
    code: CodeType
    instruction: int


def stacks(only: int | None = None) -> dict[int, list[Position]]:
    """Of each thread, from the innermost frame outwards."""
    # On Python 3.11, a collection within these calls can drop the GIL and leave them with a freed frame.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # it would refer to itself, and keep the others' tensors
        return {thread: list(_positions(at)) for thread, at in frames.items() if only in (None, thread)}
    finally:
        gc.set_threshold(*thresholds)


def place_of(stack: list[Position], other_threads: Iterable[list[Position]] = ()) -> Place:
    """On a GPU, another thread than the one that trains compiles the backward pass."""
    kinds = list(map(_kind, stack))
    if "compiling" in (*kinds, *(_kind(each) for other in other_threads for each in other)):
        return "compiling"
    if kinds[0] == "collective":
        return "collective"
    hook = next((kind for kind in kinds if kind in ("callback", "step's hook")), None)
    if hook == "callback":
        return "callback"
    if "next batch" in kinds:
        return "data"
    if "data" in kinds:
        return "new epoch"
    if "backward" in kinds:
        return "backward"
    return "step" if hook or "step" in kinds or kinds[0] == "loop" else "script"


def _positions(frame: FrameType | None) -> Iterator[Position]:
    while frame:
        yield Position(frame.f_code, frame.f_lasti)
        frame = frame.f_back


def _kind(position: Position) -> str:
    return _kind_of(position.code.co_filename, position.code.co_name)


@functools.lru_cache(maxsize=4096)
def _kind_of(file: str, function: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, f"{file}:{function}")), "")
