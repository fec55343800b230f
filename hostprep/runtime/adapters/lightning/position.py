"""Where the loop stood at a checkpoint, and how it gets back there.

Lightning saves from inside a batch or an epoch, and each release guesses differently at what was left to do.
hostprep saves between two, and sets the loop's counters without telling it that it restarts.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any, Literal

import torch

from hostprep.runtime.adapters.lightning import (
    epoch_replay,
    layout,
    parameter_groups,
    pruning,
    rank_state,
    settings,
    storage,
)
from hostprep.runtime.adapters.lightning.data_order import INEXACT_WARNING, DataOrder
from hostprep.runtime.adapters.lightning.hooks import replaced
from hostprep.runtime.adapters.torch.new_streams import NewStreams
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.run.record import SHAPE_OF_OPTIMIZER, TRAINED
from hostprep.runtime.run.weights import Weights
from hostprep.runtime.session import Session

# "cut short" is an epoch that Lightning has closed before its last batch, since training has ended.
Place = Literal["before validation", "between batches", "between epochs", "cut short"]

_RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")


def save(
    trainer: Any, session: Session, order: DataOrder, place: Place, state: dict[str, Any], folder: Path
) -> None:
    """`state` is the rank's."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    parts = None if validation._combined_loader is None else validation._combined_loader.flattened
    # A script may also end training because it has caught a SIGTERM.
    is_for_sigterm = session.is_stopping and session.reporter.channel.got_sigterm()
    is_whole = not storage.has_own_format(trainer.strategy)
    masks = pruning.masks(trainer.lightning_module) if is_whole else {}
    position = {
        "place": place,
        "epoch": trainer.current_epoch - (place == "cut short"),
        "should_stop": bool(trainer.should_stop) and not is_for_sigterm,
        "rows_in_batch": settings.rows_in_batch(trainer),
        "order": order.capture(),
        "validation": parts and [getattr(part, "_iterator", None) is not None for part in parts],
        "validation_made": validation._last_val_dl_reload_epoch,
        "masks": masks,
        "masked_values": pruning.masked_values(trainer, masks),
        "initial_weights": pruning.initial_weights(trainer) if is_whole else [],
        "groups": parameter_groups.changes(trainer) if is_whole else [],
        "state": state | {"gradients": rank_state.gradients(trainer)},
    }
    torch.save(position, folder / layout.RANK.format(session.checkpoints.ranks.rank))


class SavedPosition:
    def __init__(self, trainer: Any, session: Session, framework: Framework, order: DataOrder) -> None:
        self._trainer, self._session, self._framework, self._order = trainer, session, framework, order
        self._loop = trainer.fit_loop
        resumed, ranks = session.stage.resumed, session.checkpoints.ranks
        assert resumed is not None
        self._streams = NewStreams(session, framework.device)
        self._has_same_ranks = resumed.world_size == ranks.size
        self._folder = folder = session.checkpoints.path(resumed.step)
        own = folder / layout.RANK.format(ranks.rank)
        self._saved = storage.load_file(own if own.exists() else min(folder.glob(layout.RANK.format("*"))))
        self.is_within_epoch: bool = self._saved["place"] != "between epochs"
        if self.is_within_epoch and not self._saved["epoch"]:
            order.repeat(self._saved["order"])  # Lightning begins the first epoch's loader as it makes it

    def read_checkpoint(self) -> dict[str, Any]:
        """Lightning's own, with the weights named as the module names them now."""
        checkpoint = storage.read(self._trainer.strategy, self._folder)
        if not storage.has_own_format(self._trainer.strategy):
            pruning.rename_for(self._trainer.lightning_module, checkpoint["state_dict"], self._saved["masks"])
        return checkpoint

    def restore_masks_and_groups(self) -> None:
        """Once the optimizers are made, and before they are loaded."""
        pruning.add_masks(self._trainer.lightning_module, self._saved["masks"])
        if not self._session.stage.has_changed(*SHAPE_OF_OPTIMIZER):
            parameter_groups.restore(self._trainer, self._saved["groups"])

    def restore_counters(self, counters: dict[str, Any]) -> None:
        """Once the loaders are made, as they were in the first launch."""
        trainer, loop, saved, stage = self._trainer, self._loop, self._saved, self._session.stage
        self._order.make_as_before(saved["order"])
        loop.load_state_dict(counters)
        _forget_restart(loop)
        is_to_go_on = stage.saved_record.length != stage.record.length or stage.may_train_on
        trainer.should_stop = trainer.should_stop or (saved["should_stop"] and not is_to_go_on)
        if not self.is_within_epoch:
            return
        trackers = (loop.epoch_progress.current, loop.epoch_progress.total)
        closed = [dict(vars(tracker)) for tracker in trackers]
        for tracker in trackers:
            vars(tracker).update(dict.fromkeys(vars(tracker), saved["epoch"]))
        if saved["place"] == "cut short" and loop.done:
            self.is_within_epoch = False
            for tracker, values in zip(trackers, closed):
                vars(tracker).update(values)

    def go_on(self) -> None:
        """After on_train_start. It trains the rest of an epoch that was interrupted."""
        loop, saved = self._loop, self._saved
        self._set_validation_up()
        if not self.is_within_epoch:
            self._order.restore_between_epochs(saved["order"], self._has_same_batches)
            self._restore_rank()
            return
        self._begin_epoch_again()
        self._order.repeat(saved["order"])
        rejoin = functools.partial(self._rejoin, loop.epoch_loop.on_run_start)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(loop.epoch_loop, reset=lambda: None, on_run_start=rejoin))
            stack.enter_context(rank_state.logging_on(self._trainer, saved["state"]))
            loop.advance()
        loop.on_advance_end()

    @property
    def _has_same_batches(self) -> bool:
        return self._has_same_ranks and self._saved["rows_in_batch"] == settings.rows_in_batch(self._trainer)

    def _begin_epoch_again(self) -> None:
        """on_train_epoch_start sets up what no checkpoint holds, such as a stream's epoch."""
        trainer, weights = self._trainer, Weights(self._framework).digests()
        rank_state.restore_random_numbers(trainer, self._saved["state"]["epoch_random"])
        with epoch_replay.undone(trainer):
            self._loop.on_advance_start()
        if storage.has_own_format(trainer.strategy) and Weights(self._framework).digests() != weights:
            self._session.reporter.warn_once(
                "on_train_epoch_start changes the weights, and has now done so twice in this epoch"
            )

    def _rejoin(self, begin_reading: Any, fetcher: Any) -> None:
        saved, epoch_loop = self._saved, self._loop.epoch_loop
        begin_reading(fetcher)
        self._order.pass_used(saved["order"], None if self._has_same_batches else self._recount_batches())
        self._restore_rank()
        if saved["place"] == "before validation":
            epoch_loop.on_advance_end(fetcher)

    def _recount_batches(self) -> int:
        """The whole steps of the new size that the used rows come to."""
        trainer, saved = self._trainer, self._saved
        accumulated, size = trainer.accumulate_grad_batches, settings.rows_in_batch(trainer)
        rows = saved["order"]["used"] * saved["rows_in_batch"]
        progress = self._loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            batches = -(-rows // size)
        else:
            batches = rows // (size * accumulated) * accumulated
            if batches * size != rows or not self._has_same_ranks:
                self._session.reporter.warn_once(INEXACT_WARNING)
        vars(progress.current).update(dict.fromkeys(vars(progress.current), batches))
        return int(batches)

    def _set_validation_up(self) -> None:
        """Making its loader and starting persistent workers draw random numbers, but only the first time."""
        trainer, validation = self._trainer, self._loop.epoch_loop.val_loop
        if not (self._saved["validation"] and trainer.enable_validation):
            return
        trainer.validating = True
        validation.setup_data()
        trainer.training = True
        validation._last_val_dl_reload_epoch = self._saved["validation_made"]
        parts = [] if validation._combined_loader is None else validation._combined_loader.flattened
        for part, had_workers in zip(parts, self._saved["validation"]):
            if had_workers:
                iter(part)

    def _restore_rank(self) -> None:
        trainer, saved = self._trainer, self._saved
        if not storage.has_own_format(trainer.strategy):
            pruning.remove_other_masks(trainer.lightning_module, saved["masks"])
            pruning.restore_masked_values(trainer.lightning_module, saved["masks"], saved["masked_values"])
            pruning.restore_initial_weights(trainer, saved["initial_weights"])
        rank_state.restore(trainer, saved["state"], not self._session.stage.has_changed(TRAINED))
        self._streams.seed()


def _forget_restart(loop: Any) -> None:
    vars(loop).update(dict.fromkeys(vars(loop).keys() & _RESTART_FLAGS, False))
    for inner in vars(loop).values():
        if hasattr(inner, "_restarting"):
            _forget_restart(inner)
