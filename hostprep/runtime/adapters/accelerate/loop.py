"""`hostprep_loop.Loop`: for a training loop of your own on accelerate, what a Trainer gets by itself."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.accelerate.accelerator import AcceleratorFramework
from hostprep.runtime.adapters.accelerate.data_position import (
    INEXACT_WARNING,
    rest_of_epoch,
    rows_in_batch,
    skip_batches,
)
from hostprep.runtime.adapters.accelerate.loadable import loadable_state
from hostprep.runtime.adapters.accelerate.sampler_state import SamplerState
from hostprep.runtime.adapters.bitsandbytes import unmark_loaded_state
from hostprep.runtime.adapters.torch import random_state
from hostprep.runtime.adapters.torch.hyperparameters import Hyperparameters, optimizer_class
from hostprep.runtime.adapters.torch.new_streams import NewStreams
from hostprep.runtime.adapters.transformers import structure
from hostprep.runtime.checkpoints.copies import ReadFile
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run.data_reading import summarize
from hostprep.runtime.run.record import GLOBAL_BATCH, OPTIMIZER_CLASS, SHAPE_OF_OPTIMIZER, RunRecord
from hostprep.runtime.run.weights import layer_settings

_VERSION = 1
_FILE_NAME = "hostprep-loop.json"
_END = object()

this_rank().sign_in("outside")


@dataclass
class _Position:
    seed: int
    step: int = 0
    epoch: int = 0
    batches: int = 0  # of this epoch


class _LoopFramework(AcceleratorFramework):
    """accelerate stores no settings but the optimizer's, which show once they are loaded."""

    cannot_change = SHAPE_OF_OPTIMIZER
    layout = structure  # a Loop seals its own, so one without a manifest can only be a Trainer's

    def __init__(self, accelerator: Any, folder: Path, steps: int, saves: bool, keep: int | None) -> None:
        self.accelerator, self.device = accelerator, accelerator.device
        self.folder, self.saves, self.keep = folder, saves, keep
        self._steps = steps

    @functools.cached_property
    def fresh(self) -> Hyperparameters:
        return Hyperparameters(self.accelerator._optimizers, self.accelerator._schedulers)

    def models(self) -> list[Any]:
        return list(self.accelerator._models)

    def describe(self) -> RunRecord:
        settings = {OPTIMIZER_CLASS: ", ".join(map(optimizer_class, self.accelerator._optimizers))}
        settings |= random_state.seed_setting() | self.fresh.settings(self._steps)
        return RunRecord(settings | layer_settings(self.models()), f"{self._steps} steps", self._steps)

    def saved_here(self, read: ReadFile) -> bool:
        return read(_FILE_NAME) is not None


class Loop:
    """Make it after `accelerator.prepare()`. Entering it resumes from the newest good checkpoint."""

    def __init__(
        self,
        accelerator: Any,
        *,
        steps: int,
        save_steps: int | None = None,
        keep: int | None = None,
        output_dir: str | Path | None = None,
    ) -> None:
        if accelerator.project_configuration.automatic_checkpoint_naming:
            raise ValueError("Loop names and prunes checkpoints itself: turn automatic_checkpoint_naming off")
        for name, value in {"steps": steps, "save_steps": save_steps, "keep": keep}.items():
            if (value is not None or name == "steps") and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
        self._accelerator = accelerator
        self._steps, self._save_steps, self._keep = steps, save_steps, keep
        self._folder = Path(output_dir or this_rank().channel.runtime_config().job.output_dir)
        self._position = _Position(torch.initial_seed() % 2**32)
        self._rows: int | None = 0  # of this epoch, on all ranks together
        self._has_begun = self._has_ended = self._is_cut_short = False

    @property
    def step(self) -> int:
        """The optimizer steps that are done."""
        return self._position.step

    def __enter__(self) -> Loop:
        accelerator, saves = self._accelerator, bool(self._save_steps)
        framework = _LoopFramework(accelerator, self._folder, self._steps, saves, self._keep)
        session = framework.new_session(wants_cpu=accelerator.state._cpu, wants_fsdp=False)
        with contextlib.ExitStack() as stack:
            self._session = stack.enter_context(session)
            self._sampler_state = SamplerState(session)
            self._resume(framework.fresh)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None and self._is_cut_short:
            self._session.reporter.say("the loop was left in the middle of a batch, or by an error")
            error = (RuntimeError, RuntimeError("the loop did not reach its end"), None)
        if error[0] is not None:
            self._exit.__exit__(*error)
            return
        with self._exit:
            self._begin()
            if self.step:
                self._save(script_wants_it=True)

    def batches(self, loader: Any) -> Iterator[Any]:
        """A prepared loader's batches, epoch after epoch, from where the checkpoint left off to `steps`."""
        position, session = self._position, self._session
        rows_per_batch = rows_in_batch(loader, self._accelerator.num_processes)
        if not self._has_begun:
            is_first_rank = session.checkpoints.ranks.rank == 0
            data = summarize(loader.dataset) if is_first_rank and hasattr(loader, "dataset") else None
            batch = rows_per_batch * self._accelerator.gradient_accumulation_steps
            session.stage.amend({GLOBAL_BATCH: str(batch)}, data)
            self._begin()
        self._sampler_state.watch(loader)
        while not self._has_ended and self.step < self._steps:
            for batch in self._rest_of_epoch(loader, rows_per_batch):
                position.batches += 1
                self._rows = (self._rows or 0) + rows_per_batch
                self._is_cut_short = True
                try:
                    yield batch
                except GeneratorExit:
                    self._is_cut_short = _is_unwinding(sys._getframe().f_back)
                    raise
                self._is_cut_short = False
                if self.step >= self._steps:
                    return
            if not position.batches:
                raise ValueError("the data loader has no batches")
            position.epoch, position.batches, self._rows = position.epoch + 1, 0, 0

    def advance(self, loss: Any) -> None:
        """Call it last for each batch. After an optimizer step it may save; on a stop it never returns."""
        self._begin()
        self._is_cut_short = False
        self._session.see_batch(torch.as_tensor(loss))
        if not self._accelerator.sync_gradients:
            return
        self._position.step += 1
        wants_save = self._session.end_step(self.step, self._steps)
        self._session.see_loss(float(torch.as_tensor(loss).detach()))
        is_own = bool(self._save_steps and self.step % self._save_steps == 0)
        if wants_save or is_own:
            self._save(is_own or self.step == self._steps)

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Inside, `deadlines.start` holds in place of `deadlines.step`, and any output is a sign of life."""
        return self._session.reporter.during("start")

    def _resume(self, fresh: Hyperparameters) -> None:
        session, accelerator = self._session, self._accelerator
        self._position.seed = session.checkpoints.ranks.gather(self._position.seed)[0]
        if path := session.resume():
            self._position = _read_position(path)
            self._sampler_state.load(self.step)
            streams = NewStreams(session, accelerator.device)
            with loadable_state():
                accelerator.load_state(str(path))
            streams.seed()
            accelerator.step = 0  # it counts batches towards a step, whose size may have changed
            for optimizer in accelerator._optimizers:
                unmark_loaded_state(optimizer)
            self._apply_changes(fresh)
        else:
            session.reporter.say(f"starting from step 0; checkpoints go to {session.checkpoints.folder}")

    def _apply_changes(self, fresh: Hyperparameters) -> None:
        stage, accelerator, say = self._session.stage, self._accelerator, self._session.reporter.say
        assert stage.resumed is not None
        progress = stage.resumed.progress or {}
        self._rows = progress.get("rows")
        if stage.resumed.record is None:
            stage.saved_record.settings |= fresh.loaded_settings()
            stage.amend({})
        is_longer = stage.saved_record.steps not in (None, self._steps) and fresh.depend_on_length
        if is_longer or stage.has_changed(*fresh.settings(self._steps)):
            # accelerate steps a scheduler once for each rank.
            is_by_rank = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
            is_by_rank = is_by_rank and accelerator.state.deepspeed_plugin is None
            ratio = accelerator.num_processes / stage.resumed.world_size
            fresh.put_in_force(scale=ratio if is_by_rank else 1)
        if is_longer:
            say(f"training on to step {self._steps}, with the schedule for that length")

    def _begin(self) -> None:
        """Only now, since the data and the batch are known once the script asks for batches."""
        if not self._has_begun:
            self._has_begun = True
            stage = self._session.stage
            is_to_go_on = stage.saved_record.steps != self._steps or stage.may_train_on
            self._has_ended = self.step >= self._steps or (stage.had_ended and not is_to_go_on)
            self._session.begin(self.step, self._steps, self._has_ended)

    def _save(self, script_wants_it: bool) -> None:
        session, path = self._session, self._session.checkpoints.path(self.step)

        def write() -> None:
            with session.saves.deferring():
                self._accelerator.save_state(str(path))

        if session.before_save(self.step, script_wants_it):
            if not session.saves.attempt(write):
                return
            text = json.dumps({"version": _VERSION, **asdict(self._position)})
            session.checkpoints.by_leader(lambda: (path / _FILE_NAME).write_text(text))
            self._sampler_state.save(self.step, is_within_epoch=self._position.batches > 0)
        session.after_save(self.step, None, {"epoch": self._position.epoch, "rows": self._rows})

    def _rest_of_epoch(self, loader: Any, rows_per_batch: int) -> Iterator[Any]:
        """Its order depends on the epoch alone, and starting it leaves the model's random numbers alone."""
        position, seed = self._position, self._position.seed + self._position.epoch
        if generator := getattr(loader, "synchronized_generator", None):
            generator.manual_seed(seed)
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(position.epoch)
        if self._rows is None:  # a checkpoint without a record
            self._rows = position.batches * rows_per_batch
        is_replayed, process = self._sampler_state.will_replay, random_state.of_process()
        kept = random_state.capture(process if is_replayed else {"torch": torch.default_generator})
        if self._rows != position.batches * rows_per_batch:
            ranks = self._accelerator.num_processes
            loader, is_exact = rest_of_epoch(loader, self._rows, rows_per_batch, ranks, is_replayed)
            if not is_exact:
                self._session.reporter.warn_once(INEXACT_WARNING)
        elif position.batches:
            loader = skip_batches(loader, position.batches)
        torch.default_generator.manual_seed(seed)
        with self._sampler_state.epoch():
            batches = iter(loader)
            first = next(batches, _END)
        random_state.restore(process, kept)
        # accelerate 0.30 gives None where no batch is left.
        if first is not _END and not (first is None and position.batches):
            yield first
            yield from batches


def _is_unwinding(frame: FrameType | None) -> bool:
    """Whether an exception has ended the script's `for`, and not a `break`.

    A generator is closed alike by both. Only the instruction that the script stands at tells them apart.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:  # such as a progress bar's
        frame = frame.f_back
    if frame is None:
        return False
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    return done[-1].opname.startswith(("CALL", "PRECALL", "RAISE", "RERAISE", "BINARY", "LOAD", "COMPARE"))


def _read_position(checkpoint: Path) -> _Position:
    if not (checkpoint / _FILE_NAME).exists():
        raise RefusalError(f"{checkpoint} was not saved by a Loop. Give the job another output folder.")
    fields = json.loads((checkpoint / _FILE_NAME).read_bytes())
    if fields.pop("version") > _VERSION:
        raise RefusalError(f"{checkpoint / _FILE_NAME} comes from a later release. Upgrade hostprep.")
    return _Position(**fields)
