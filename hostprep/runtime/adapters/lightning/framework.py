"""A Lightning Trainer as the session sees it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.deepspeed.engine import use_local_storage, zero3_shard
from hostprep.runtime.adapters.lightning import layout, settings
from hostprep.runtime.adapters.lightning.launch import is_a
from hostprep.runtime.adapters.lightning.optimizers import Optimizers
from hostprep.runtime.adapters.lightning.script_files import model_checkpoints
from hostprep.runtime.adapters.lightning.storage import has_own_format
from hostprep.runtime.adapters.torch.observers import was_loaded
from hostprep.runtime.checkpoints.copies import ReadFile
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.run.record import SHAPE_OF_OPTIMIZER, RunRecord
from hostprep.runtime.run.weights import layer_settings


class LightningFramework(Framework):
    layout = layout
    shard_of = staticmethod(zero3_shard)

    def __init__(self, trainer: Any, optimizers: Optimizers) -> None:
        self._trainer, self._optimizers = trainer, optimizers
        # The script's folder may be another at each launch, or the same as another job's.
        self.folder = Path(this_rank().channel.runtime_config().job.output_dir)
        self.device = trainer.strategy.root_device
        self.saves = any(
            getattr(each, "save_top_k", 1) or getattr(each, "save_last", False)
            for each in trainer.checkpoint_callbacks
        )
        self.keep = _kept_by(model_checkpoints(trainer))
        # Such a strategy loads the optimizers together with the weights.
        self.cannot_change = () if trainer.strategy.lightning_restore_optimizer else SHAPE_OF_OPTIMIZER

    def models(self) -> list[Any]:
        return [self._trainer.lightning_module]

    def was_loaded(self, weight: Any) -> bool:
        """A Tuner loads all of them, to undo its trial."""
        return was_loaded(weight) and not hasattr(self._trainer, "hostprep_finders")

    def describe(self) -> RunRecord:
        trainer = self._trainer
        found = settings.of_script(trainer) | layer_settings(self.models()) | self._optimizers.shape()
        return RunRecord(found, settings.length(trainer), data=settings.data_summary(trainer))

    def saved_here(self, read: ReadFile) -> bool:
        return read(layout.STATE) is not None

    def best_step(self, checkpoint: Path) -> int | None:
        return layout.read_state(checkpoint)["best_step"]  # type: ignore[no-any-return]

    def save_on_each_node(self, checkpoints: Checkpoints) -> None:
        strategy = self._trainer.strategy
        if is_a(strategy, "DeepSpeedStrategy"):
            use_local_storage()
        elif has_own_format(strategy):
            raise needs_shared_folder(type(strategy).__name__, checkpoints)

    def resharded(self, checkpoints: Checkpoints, step: int) -> AbstractContextManager[Path]:
        raise RefusalError(
            f"Lightning's DeepSpeed strategy cannot load {checkpoints.path(step)} on another number of "
            "ranks. Resume on as many as saved it.",
            "world-size-changed",
        )


def needs_shared_folder(what: str, checkpoints: Checkpoints) -> RefusalError:
    return RefusalError(
        f"{what} resumes only from a folder that all nodes share, and they do not share "
        f"{checkpoints.folder}. Give the job an `output_dir` on shared storage."
    )


def _kept_by(callbacks: list[Any]) -> int | None:
    """The newest and the one before, and the best if there is a metric."""
    if any(callback.save_top_k < 0 for callback in callbacks):
        return None
    return 3 if any(callback.monitor for callback in callbacks) else 2
