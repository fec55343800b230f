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

TOPOLOGY_VARIABLE = "HOSTPREP_TOPOLOGY"
_STANDBY_VARIABLE = "HOSTPREP_STANDBY"

# Once the key has been imported, it is passed to these functions of these modules of the runtime.
_HOOKS = {
    "signal": "adapters.sigterm:observe_sigterm",
    "torch": "reporter:offer_stacks reporter:note_fatal_error",
    "torch.serialization": "adapters.torch.saves:hook_save",
    "torch.nn.modules.module": "adapters.torch.observers:observe_loading",
    "torch.nn.parameter": "adapters.torch.observers:observe_copying",
    "safetensors": "adapters.torch.saves:hook_safetensors_reader",
    "safetensors.torch": "adapters.torch.saves:hook_safetensors",
    "torch.distributed.checkpoint.state_dict_saver": "adapters.torch.saves:hook_distributed_checkpoint",
    "torch.distributed.checkpoint.state_dict": "adapters.torch.steps:hook_state_dict",
    "torch.utils.data.dataloader": "adapters.torch.epochs:observe_epochs",
    "torch.optim.optimizer": "adapters.torch.steps:hook_optimizer",
    "accelerate": "adapters.accelerate.saves:hook_save_state",
    "deepspeed.runtime.engine": "adapters.deepspeed.saves:hook_engine",
    "transformers.modeling_utils": "adapters.transformers.pretrained:hook_from_pretrained",
    "transformers.trainer": "adapters.transformers.trainer:hook_trainer",
    "transformers.training_args": "adapters.transformers.cpu:hook_training_arguments "
    "adapters.transformers.output_folder:hook_training_arguments",
    "lightning.pytorch.trainer.trainer": "adapters.lightning.trainer:hook_trainer",
    "pytorch_lightning.trainer.trainer": "adapters.lightning.trainer:hook_trainer",
    "accelerate.accelerator": "adapters.accelerate.with_deepspeed:hook_accelerator",
    "accelerate.utils.launch": "adapters.accelerate.launcher:hook_simple_launcher",
    "deepspeed.runtime.zero.config": "adapters.deepspeed.config:hook_zero_config",
    "deepspeed.comm.comm": "adapters.deepspeed.lone_rank:hook_discovery",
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
    try:
        for source, function in (hook.split(":") for hook in _HOOKS[module.__name__].split()):
            getattr(import_module(f"{PACKAGE}.{source}"), function)(module)
    except Exception as error:
        print(
            f"hostprep: WARNING: cannot hook {module.__name__} ({error!r}). "
            "Do not count on sealed checkpoints, resume or a save on stop.",
            file=sys.stderr,
            flush=True,
        )


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first sitecustomize on its path; the user or the distribution may have one."""
    others = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, PACKAGE))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    sys.meta_path.insert(0, _ImportWatcher())
    if "signal" in sys.modules:  # through a .pth file
        _hook(sys.modules["signal"])
    if TOPOLOGY_VARIABLE in os.environ:
        import_module(f"{PACKAGE}.pinning").follow_the_gpu(os.environ[TOPOLOGY_VARIABLE])
    _run_hidden_sitecustomize()


def _start_as_standby() -> None:
    """Python would print an error in here and go on to the script, beside the ranks that are running it."""
    try:
        with open("/proc/self/environ", "rb") as file:  # a .pth file may have changed os.environ
            entries = os.fsdecode(file.read()).split("\0")[:-1]
        _start()
        import_module(f"{PACKAGE}.standby.process").stand_by(dict(each.split("=", 1) for each in entries))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "sitecustomize":
    _start_as_standby() if _STANDBY_VARIABLE in os.environ else _start()
