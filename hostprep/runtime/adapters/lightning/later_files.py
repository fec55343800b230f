"""The files of a plain ModelCheckpoint, written in the background. An older one goes only after the newer."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import Any

from hostprep.runtime.adapters.lightning import whole_files
from hostprep.runtime.adapters.lightning.hooks import wrapped
from hostprep.runtime.adapters.lightning.whole_files import (
    is_local,
    link_or_copy,
    regular_file,
    through_draft,
)
from hostprep.runtime.adapters.torch.staging import StagedArchive, stage_archive
from hostprep.runtime.script_reading import names_in, own_methods
from hostprep.runtime.session import Session

_LIGHTNINGS = ("lightning.", "lightning_fabric.", "pytorch_lightning.")
_PATHS = {"best_model_path", "kth_best_model_path", "last_model_path", "best_k_models"}


class LaterFiles:
    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session, self._writes = trainer, session, session.saves.writes
        self._staged: dict[str, tuple[StagedArchive, threading.Event]] = {}

    def attach(self, callbacks: list[Any], stack: contextlib.ExitStack) -> None:
        """A subclass of either may upload the file at once, and a link to it would dangle."""
        plugin = self._trainer.strategy.checkpoint_io
        plain = [each for each in callbacks if _is_lightnings(each, "ModelCheckpoint")]
        is_on = self._session.config.job.background and not self._may_hand_files_on()
        if is_on and _is_lightnings(plugin, "TorchCheckpointIO"):
            for callback in (each for each in plain if each.save_last != "link"):
                stack.enter_context(
                    wrapped(callback, _save_checkpoint=self._save, _remove_checkpoint=self._remove)
                )
            stack.callback(self._staged.clear)

    def is_pending(self, path: str | Path) -> bool:
        return str(path) in self._staged and not self._staged[str(path)][1].is_set()

    def is_file(self, path: str) -> bool:
        return self.is_pending(path) or os.path.isfile(path)

    def content(self, path: Path) -> Any:
        """Of a file that is still being written. It holds until the next is staged."""
        return self._staged[str(path)][0].load() if self.is_pending(path) else None

    def link(self, source: Path, target: Path) -> None:
        self._writes.then(target, lambda: link_or_copy(source, target))

    def _may_hand_files_on(self) -> bool:
        """Lightning has no hook after a save, so any other may give the path to a process that reads it."""
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        return any(_PATHS & names_in(own_methods(owner).values()) for owner in owners)

    def _save(self, original: Any, trainer: Any, path: str) -> None:
        plugin = trainer.strategy.checkpoint_io
        is_last = self._session.is_near_end(trainer.global_step) or trainer.should_stop
        is_blocking = is_last or not self._writes.is_on
        with contextlib.nullcontext() if is_blocking else wrapped(plugin, save_checkpoint=self._stage):
            original(trainer, path)
        if trainer.world_size > 1 and is_local(path):
            self._session.saves.hold_on_all_ranks(Path(path))

    def _stage(self, original: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        self._writes.begin_save(self._trainer.global_step)
        self._staged = {name: each for name, each in self._staged.items() if self.is_pending(name)}
        target = regular_file(path) if storage_options is None else None
        if target is None or (staged := stage_archive(self._writes, checkpoint)) is None:
            self._writes.wait()
            original(checkpoint, path, storage_options=storage_options)
            return

        def write(draft: Path) -> None:
            with open(draft, "wb") as file:
                staged.write(file)

        target.parent.mkdir(parents=True, exist_ok=True)
        self._writes.submit(target, lambda: through_draft(target, write), staged.buffer)
        self._staged[str(path)] = staged, self._writes.done()
        whole_files.written.add(str(path))

    def _remove(self, original: Any, trainer: Any, path: str) -> None:
        plugin = trainer.strategy.checkpoint_io
        with wrapped(plugin, remove_checkpoint=self._remove_later):
            original(trainer, path)

    def _remove_later(self, original: Any, path: Any) -> None:
        self._writes.then(Path(path), lambda: original(path))


def _is_lightnings(value: Any, class_name: str) -> bool:
    return type(value).__name__ == class_name and type(value).__module__.startswith(_LIGHTNINGS)
