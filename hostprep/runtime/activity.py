"""What a rank is doing, read from its Python stack. Nothing is hooked, so a step pays nothing for it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from types import FrameType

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
# accelerate reads one batch ahead.
_FIRST_BATCHES = 2


def place_of(frame: FrameType, other_threads: Iterable[FrameType] = ()) -> Place:
    """`frame` is the training thread's innermost. On a GPU, another thread compiles the backward pass."""
    stack = list(_stack(frame))
    kinds = list(map(_kind, stack))
    if "compiling" in (*kinds, *(_kind(each) for other in other_threads for each in _stack(other))):
        return "compiling"
    if kinds[0] == "collective":
        return "collective"
    hook = next((kind for kind in kinds if kind in ("callback", "step's hook")), None)
    if hook == "callback":
        return "callback"
    if "next batch" in kinds:
        loader = stack[kinds.index("next batch")].f_locals.get("self")
        return "data" if getattr(loader, "_num_yielded", 0) >= _FIRST_BATCHES else "new epoch"
    if "data" in kinds:
        return "new epoch"
    if "backward" in kinds:
        return "backward"
    return "step" if hook or "step" in kinds or kinds[0] == "loop" else "script"


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _kind(frame: FrameType) -> str:
    return _kind_of(frame.f_code.co_filename, frame.f_code.co_name)


@functools.lru_cache(maxsize=4096)
def _kind_of(file: str, function: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, f"{file}:{function}")), "")
