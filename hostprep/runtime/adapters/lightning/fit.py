"""Ties one fit() call of a Trainer to a session."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.lightning import layout, rank_state, settings
from hostprep.runtime.adapters.lightning.data_order import DataOrder
from hostprep.runtime.adapters.lightning.framework import LightningFramework, needs_shared_folder
from hostprep.runtime.adapters.lightning.hooks import replaced, wrapped
from hostprep.runtime.adapters.lightning.launch import is_a
from hostprep.runtime.adapters.lightning.optimizers import Optimizers
from hostprep.runtime.adapters.lightning.position import SavedPosition
from hostprep.runtime.adapters.lightning.script_files import ScriptFiles
from hostprep.runtime.adapters.lightning.steps import Steps
from hostprep.runtime.adapters.lightning.whole_files import is_local
from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.session import Session


class Fit:
    """The session begins where Lightning would load a checkpoint, and ends with the loop, as `stack` does."""

    def __init__(self, package: Any, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._package, self._trainer, self._stack = package, trainer, stack
        self._optimizers = Optimizers(trainer)
        self._order = DataOrder(trainer)
        self._position: SavedPosition | None = None  # if it resumes
        self._checkpoint: dict[str, Any] = {}  # until all of it is loaded
        self._until_resumed = contextlib.ExitStack()

    def attach(self) -> None:
        trainer, enter = self._trainer, self._stack.enter_context
        enter(self._order.watching(self._package.utilities.CombinedLoader))
        enter(wrapped(trainer._checkpoint_connector, _restore_modules_and_callbacks=self._open))
        enter(wrapped(trainer.strategy, setup=self._set_up))
        enter(wrapped(trainer.fit_loop, run=self._train))
        # Its handler for SIGTERM saves nothing, and may exit with 0.
        enter(replaced(trainer._signal_connector, register_signal_handlers=lambda: None))

    def _set_up(self, original: Any, *positional: Any, **named: Any) -> None:
        original(*positional, **named)
        self._optimizers.note_as_made()

    def _open(self, restore: Any, asked: Any = None, *more: Any, **named: Any) -> None:
        trainer, reporter = self._trainer, this_rank()
        self._framework = framework = LightningFramework(trainer, self._optimizers)
        try:
            self._session = session = self._stack.enter_context(Session(framework))
        except RefusalError as refusal:
            reporter.refuse(refusal)
        count = trainer.world_size
        reporter.say(f"Lightning runs {count} {'ranks' if count > 1 else 'rank'} on {framework.device.type}")
        if not (framework.saves or session.config.job.save_every or session.saves.adds_some):
            reporter.say(
                "WARNING: the Trainer has no ModelCheckpoint that saves, so a crash loses all steps since "
                "the last clean stop; set checkpoints.every"
            )
        folder = session.resume()
        self._files = ScriptFiles(trainer, session)
        self._files.attach(self._stack)
        if folder is None:
            restore(self._starting_point(asked), *more, **named)
        else:
            self._resume(folder, restore)
        if trainer._checkpoint_connector._user_managed:
            trainer.ckpt_path = asked  # which a later test() loads

    def _starting_point(self, asked: Any) -> Any:
        """For a stage without a checkpoint. `asked` is the script's ckpt_path, with "last" looked up."""
        session, say, ranks = self._session, self._session.reporter.say, self._session.checkpoints.ranks
        asked, is_leftover = ranks.gather((asked, asked and self._files.is_leftover(str(asked))))[0]
        if is_leftover:
            say(f"not resuming from {asked}, which a lost launch or an earlier run has left")
        elif asked:
            if not all(ranks.gather(not is_local(asked) or os.path.exists(os.path.expanduser(asked)))):
                raise RefusalError(f"the script resumes from {asked}, which is not there.", "no-checkpoint")
            say(f"starting from {asked}, as the script asks")
            self._files.began_afresh = False
            return asked
        say(f"starting from step {self._trainer.global_step}; checkpoints go to {session.checkpoints.folder}")
        return None

    def _resume(self, folder: Path, restore: Any) -> None:
        trainer, enter = self._trainer, self._stack.enter_context
        self._position = SavedPosition(trainer, self._session, self._framework, self._order)
        with replaced(trainer.strategy, load_checkpoint=lambda *_, **__: self._read(folder)):
            restore(str(folder / layout.MODEL))
        # The loop and the optimizers follow once the data and the settings have been compared.
        connector = trainer._checkpoint_connector
        enter(replaced(connector, restore_training_state=connector.restore_precision_plugin_state))
        enter(overridden(trainer, num_sanity_val_steps=0))

    def _read(self, folder: Path) -> dict[str, Any]:
        assert self._position is not None
        self._checkpoint = self._position.read_checkpoint()
        states = self._checkpoint.get("callbacks", {})
        self._files.put_back(folder, states)
        for callback in self._trainer.early_stopping_callbacks:
            if callback.state_key in states:
                states[callback.state_key]["patience"] = callback.patience  # the user may have raised it
        return self._checkpoint

    def _train(self, run: Any) -> None:
        trainer, session, position = self._trainer, self._session, self._position
        loop = trainer.fit_loop
        rank_state.note_empty_lists(trainer)
        loop.setup_data()
        self._complete_record()
        if position:
            position.restore_counters(self._checkpoint["loops"]["fit_loop"])
            position.restore_masks_and_groups()
            self._optimizers.load(session, self._checkpoint)
            self._checkpoint = {}
            self._stack.enter_context(wrapped(loop, on_run_start=self._go_on))
            # A loader that is due to be made again must wait for the saved random numbers.
            self._stack.enter_context(self._until_resumed)
            self._until_resumed.enter_context(replaced(loop, setup_data=lambda: None))
        is_within_epoch, is_done = bool(position and position.is_within_epoch), bool(position and loop.done)
        batches = loop.epoch_loop.batch_progress.current.completed if is_within_epoch else 0
        session.begin(trainer.global_step, settings.last_step(trainer, batches), has_ended=is_done)
        steps = Steps(trainer, session, self._framework, self._order, self._files)
        steps.attach(self._package.Callback, self._stack)
        if is_done:
            session.reporter.say(f"training had ended at step {trainer.global_step}; running the rest")
            # Lightning would leave out on_train_end, where a script may average or export its weights.
            for callback in filter(lambda each: is_a(each, "StochasticWeightAveraging"), trainer.callbacks):
                # Its last epoch sets this, and its on_train_end reads it.
                vars(callback).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)
            loop.reset()
            loop.on_run_start()
            loop.on_run_end()
        else:
            run()
        self._stack.close()  # while the model is on its device, and the ranks are still a group

    def _complete_record(self) -> None:
        trainer, stage, checkpoints = self._trainer, self._session.stage, self._session.checkpoints
        if not checkpoints.is_shared and any(
            is_a(it, "ZeroRedundancyOptimizer") for it in trainer.optimizers
        ):
            raise needs_shared_folder("ZeroRedundancyOptimizer", checkpoints)
        steps = checkpoints.ranks.gather(settings.planned_steps(trainer))[0]
        # Of a stream, only the epochs can be compared.
        stage.record.steps = steps or (trainer.max_epochs if trainer.max_epochs > 0 else None)
        is_owed = trainer.is_global_zero and stage.record.data is None
        found = self._optimizers.settings(stage.record.steps or 1) | settings.of_loaders(trainer)
        stage.amend(found, settings.data_summary(trainer) if is_owed else None)

    def _go_on(self, start_training: Any) -> None:
        assert self._position is not None
        start_training()
        self._until_resumed.close()
        self._position.go_on()
