"""Copied onto the job's PYTHONPATH as sitecustomize.py, to hook libraries as they are imported.

Every Python process of the job runs this, so it loads nothing more until one of those imports happens.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

PACKAGE = "_hostprep_runtime"

PINS_VARIABLE = "HOSTPREP_PINS"

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_PREFERRED = 1
# Once the key has been imported, it is passed to this function of this module of the runtime.
_HOOKS = {
    "signal": "adapters.sigterm:observe_sigterm",
    "torch": "reporter:offer_stacks",
    "torch.serialization": "adapters.torch.observers:observe_save",
    "torch.nn.modules.module": "adapters.torch.observers:observe_loading",
    "torch.nn.parameter": "adapters.torch.observers:observe_copying",
    "safetensors.torch": "adapters.torch.observers:observe_safetensors_save",
    "transformers.trainer": "adapters.transformers.trainer:hook_trainer",
    "transformers.training_args": "adapters.transformers.cpu:hook_training_arguments",
    "lightning.pytorch.trainer.trainer": "adapters.lightning.trainer:hook_trainer",
    "pytorch_lightning.trainer.trainer": "adapters.lightning.trainer:hook_trainer",
    "accelerate.accelerator": "adapters.accelerate.cpu:hook_accelerator",
    "deepspeed.comm.torch": "adapters.deepspeed.cpu:hook_backend",
}


class _ImportWatcher:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)  # type: ignore[arg-type]
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_hook(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:
                _hook(module)

        spec.loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec


def _hook(module: ModuleType) -> None:
    source, function = _HOOKS[module.__name__].split(":")
    try:
        getattr(import_module(f"{PACKAGE}.{source}"), function)(module)
    except Exception as error:
        print(
            f"hostprep: WARNING: cannot hook {module.__name__} ({error!r}). "
            "Do not count on sealed checkpoints, resume or a save on stop.",
            file=sys.stderr,
            flush=True,
        )


def _pin_to_numa_node() -> None:
    """Before any thread or large allocation exists. The variable has "NODE:CORE,CORE" for each rank."""
    pins, rank = os.environ.get(PINS_VARIABLE, "").split(), int(os.environ.get("LOCAL_RANK", "0"))
    # With several ranks, the launcher stays free, or they would all inherit its node.
    if not 0 <= rank < len(pins) or (len(pins) > 1 and "LOCAL_RANK" not in os.environ):
        return
    import ctypes

    del os.environ[PINS_VARIABLE]  # its children inherit the pin, or choose their own
    node, cores = pins[rank].split(":")
    os.sched_setaffinity(0, map(int, cores.split(",")))
    words = (ctypes.c_ulong * (int(node) // 64 + 1))()
    words[-1] = 1 << int(node) % 64
    call = map(ctypes.c_long, (_SET_MEMPOLICY[os.uname().machine], _MPOL_PREFERRED))
    if ctypes.CDLL(None, use_errno=True).syscall(*call, words, ctypes.c_ulong(len(words) * 64 + 1)):
        raise OSError(ctypes.get_errno(), "set_mempolicy was refused")


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first sitecustomize on its path; the user or the distribution may have one."""
    others = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, PACKAGE))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ImportWatcher())
    if "signal" in sys.modules:  # through a .pth file
        _hook(sys.modules["signal"])
    try:
        _pin_to_numa_node()
    except (KeyError, OSError, ValueError) as problem:
        print(f"hostprep: WARNING: this rank is not pinned to its NUMA node ({problem!r})", file=sys.stderr)
    _run_hidden_sitecustomize()
