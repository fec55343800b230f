"""The hooks around Lightning's Trainer: which calls of fit() get a session."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any, Union

import torch

from hostprep.runtime.adapters.compatibility import Methods, mismatch, warn_if_untested
from hostprep.runtime.adapters.lightning import launch
from hostprep.runtime.adapters.lightning.fit import Fit
from hostprep.runtime.adapters.lightning.whole_files import write_whole
from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.versions import tested_requirement

if TYPE_CHECKING:
    import lightning
    import pytorch_lightning

    Trainer = Union[lightning.Trainer, pytorch_lightning.Trainer]

# By the name in the Trainer's module. Callbacks come neither early enough to choose a checkpoint, nor between
# two batches.
_HOOKED: dict[str, Methods] = {
    "Trainer": {"_run": ("model", "ckpt_path"), "save_checkpoint": ("filepath",)},
    "_CheckpointConnector": {
        "_restore_modules_and_callbacks": ("checkpoint_path",),
        "restore_training_state": (),
        "restore_precision_plugin_state": (),
        "dump_checkpoint": ("weights_only",),
    },
    "_SignalConnector": {"register_signal_handlers": ()},
    "_FitLoop": dict.fromkeys(
        ("run", "setup_data", "reset", "on_run_start", "on_advance_start", "advance", "on_advance_end"), ()
    ),
    "_TrainingEpochLoop": {
        "reset": (),
        "on_run_start": ("data_fetcher",),
        "on_advance_end": ("data_fetcher",),
    },
}
_DISTRIBUTIONS = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}
_UNHOOKED = "Its checkpoints are not sealed, it does not resume by itself, and a stop does not save."

_fitting: list[Trainer] = []


def hook_trainer(module: Any) -> None:
    name = module.__name__.removesuffix(".trainer.trainer")
    package, reporter = sys.modules[name], this_rank()
    patch(module.Trainer, "__init__")(functools.partial(launch.fill_in, package))
    patch(module.Trainer, "fit")(launch.check_and_fit)
    if reporter.channel.runtime_config().job.resume_checkpoints:
        return  # the job file has the script resume through an option of its own
    for owner, methods in _HOOKED.items():
        found = getattr(module, owner, None)
        if problem := mismatch(found, methods) if found else f"it has no {owner}":
            requirement = tested_requirement(_DISTRIBUTIONS[name])
            reporter.warn_once(f"cannot hook this Lightning: {problem}. {_UNHOOKED} Install '{requirement}'.")
            return
    reporter.sign_in("outside")
    # Not fit(), since ddp_spawn starts the ranks from there.
    patch(module.Trainer, "_run")(functools.partial(_run, package))
    patch(sys.modules[f"{name}.plugins.io"].TorchCheckpointIO, "save_checkpoint")(write_whole)


def _run(package: Any, original: Any, trainer: Trainer, *positional: Any, **named: Any) -> Any:
    if trainer.state.fn != "fit":
        return original(trainer, *positional, **named)
    reporter = this_rank()
    if trainer.world_size > 1:
        reporter.is_first_on_node = trainer.local_rank == 0  # a spawned rank learns that after its imports
    if not _gets_session(package, trainer):
        return original(trainer, *positional, **named)
    warn_if_untested(_DISTRIBUTIONS[package.__name__])
    _let_cli_save_again(package, trainer)
    with contextlib.ExitStack() as stack:
        _fitting.append(trainer)
        stack.callback(_fitting.clear)
        Fit(package, trainer, stack).attach()
        return original(trainer, *positional, **named)


def _gets_session(package: Any, trainer: Trainer) -> bool:
    kinds = (package.callbacks.LearningRateFinder, package.callbacks.BatchSizeFinder)
    finders = [callback for callback in trainer.callbacks if isinstance(callback, kinds)]
    if any(finder._early_exit for finder in finders):  # a Tuner's trial, which it undoes
        trainer.hostprep_finders = [*getattr(trainer, "hostprep_finders", ()), type(finders[0]).__name__]
        return False
    if trainer.fast_dev_run or _fitting:  # or a callback's own training, such as a linear probe's
        return False
    if finders:
        what = f"a fit() with a {type(finders[0]).__name__} callback, which discards what was loaded"
        this_rank().warn_once(f"cannot hook {what}. {_UNHOOKED} Call Lightning's Tuner before fit() instead.")
        return False
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() != trainer.world_size:
        this_rank().warn_once(f"cannot hook a fit() on only some of the job's ranks. {_UNHOOKED}")
        return False
    return True


def _let_cli_save_again(package: Any, trainer: Trainer) -> None:
    """LightningCLI fails if it finds the config.yaml that it wrote in an earlier launch."""
    cli = sys.modules.get(f"{package.__name__}.cli")
    if cli and this_rank().channel.runtime_config().state.stages:
        for callback in trainer.callbacks:
            if isinstance(callback, cli.SaveConfigCallback):
                callback.overwrite = True
