"""A Trainer's place in its data. Trainer works that out from the step, which assumes one batch size."""

import math
from collections.abc import Callable
from typing import Any

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.accelerate.data_position import INEXACT_WARNING, rest_of_epoch
from hostprep.runtime.adapters.accelerate.sampler_state import SamplerState
from hostprep.runtime.adapters.transformers.structure import saved_state
from hostprep.runtime.run.record import GLOBAL_BATCH
from hostprep.runtime.session import Session
from hostprep.runtime.versions import tested_requirement

_NEEDED = ("set_initial_training_values", "_init_training_state", "_run_epoch", "get_resumed_dataloader")


class TrainerPosition:
    def __init__(self, trainer: Any, session: Session) -> None:
        self.epoch = self.rows = 0  # of that epoch, on all ranks together
        self._trainer = trainer
        self._session = session
        self._original: dict[str, Any] = {name: getattr(trainer, name, None) for name in _NEEDED}
        self._rows_per_step = self._steps_per_epoch = 0
        self._is_shifted = False
        self._rest: Any = None
        self._sampler_state = SamplerState(session)

    def replacements(self) -> dict[str, Callable[..., Any]]:
        if all(self._original.values()):
            own = (self._plan, self._load_state, self._run_epoch, self._skip_batches)
            return dict(zip(_NEEDED, own))
        if self._session.stage.has_changed(GLOBAL_BATCH):
            raise RefusalError(
                "this Trainer cannot be made to keep its place in the data with another global batch. "
                f"Install '{tested_requirement('transformers')}'."
            )
        return {}

    def progress(self) -> dict[str, int]:
        return {"epoch": self.epoch, "rows": self.rows} if self._rows_per_step else {}

    def save(self, step: int) -> None:
        self._sampler_state.save(step, is_within_epoch=self.rows > 0)

    def step_ended(self, is_end_of_epoch: bool) -> None:
        self.rows += self._rows_per_step
        if is_end_of_epoch and self._steps_per_epoch:
            self.epoch, self.rows = self.epoch + 1, 0

    def _plan(self, args: Any, loader: Any) -> tuple[Any, ...]:
        values = self._original["set_initial_training_values"](args, loader)
        epochs, per_epoch, examples, samples, batch, batches, max_steps = values
        accumulation, sealed = args.gradient_accumulation_steps, self._session.stage.resumed
        if self._trainer.accelerator.split_batches:
            batch //= args.world_size
        has_length = epochs < 2**62
        self._rows_per_step, self._steps_per_epoch = batch, per_epoch if has_length else 0
        self._is_shifted, self._rest = False, None
        if sealed is not None and not args.ignore_data_skip:
            self._sampler_state.load(sealed.step)
        self._sampler_state.watch(loader)
        if sealed is None or args.ignore_data_skip:
            return tuple(values)
        self.epoch, self.rows = self._saved_position(has_length)
        usual_epoch, usual_steps = divmod(sealed.step, per_epoch) if has_length else (0, sealed.step)
        self._is_shifted = (self.epoch, self.rows) != (usual_epoch, usual_steps * batch)
        if not self._is_shifted:
            return tuple(values)

        steps_left = per_epoch
        if self.rows:
            self._rest, is_exact = rest_of_epoch(
                loader, self.rows, batch // accumulation, args.world_size, self._sampler_state.will_replay
            )
            if not is_exact:
                self._session.reporter.warn_once(INEXACT_WARNING)
            if has_length and not (steps_left := math.ceil(len(self._rest) / accumulation)):
                self.epoch, self.rows, self._rest, steps_left = self.epoch + 1, 0, None, per_epoch
        if has_length and args.max_steps > 0:
            epochs = self.epoch + 1 + math.ceil(max(max_steps - sealed.step - steps_left, 0) / per_epoch)
        elif has_length:
            beyond = math.ceil((args.num_train_epochs - self.epoch - 1) * per_epoch)
            max_steps = sealed.step + max(steps_left + beyond, 0)
        return epochs, per_epoch, examples, samples, batch, batches, max_steps

    def _saved_position(self, has_length: bool) -> tuple[int, int]:
        stage = self._session.stage
        assert stage.resumed is not None
        step, progress = stage.resumed.step, stage.resumed.progress or {}
        if "rows" in progress:
            return progress["epoch"], progress["rows"]
        batch = int(stage.saved_record.settings.get(GLOBAL_BATCH, self._rows_per_step))
        if not has_length:
            return 0, step * batch
        per_epoch = self._steps_per_epoch
        if batch != self._rows_per_step:
            state = saved_state(self._session.checkpoints.path(step))
            per_epoch = math.ceil(step / state["epoch"] - 1e-6)
        return step // per_epoch, step % per_epoch * batch

    def _load_state(self, max_steps: int, *more: Any) -> tuple[int, int]:
        epoch, batches = self._original["_init_training_state"](max_steps, *more)
        args = self._trainer.args
        if self._session.stage.resumed:
            self._trainer.state.compute_steps(args, max_steps)  # or the saved intervals would hold
        if self._is_shifted:
            # Any whole number of steps will do, since `_run_epoch` says where the epoch ends.
            steps = max(self.rows // self._rows_per_step, 1) if self._rest is not None else 0
            return self.epoch, steps * args.gradient_accumulation_steps
        self.epoch, self.rows = epoch, batches // args.gradient_accumulation_steps * self._rows_per_step
        return epoch, batches

    def _run_epoch(self, **named: Any) -> None:
        accumulation = self._trainer.args.gradient_accumulation_steps
        if named["epoch"] > self.epoch:
            self.epoch, self.rows = named["epoch"], 0
        if self._rest is not None and self._steps_per_epoch:
            batches = named["steps_in_epoch"] = named["steps_trained_in_current_epoch"] + len(self._rest)
            named["num_update_steps_per_epoch"] = math.ceil(batches / accumulation)
        elif self._rest is not None:
            named["num_update_steps_per_epoch"] += named["steps_trained_in_current_epoch"]
            named["steps_in_epoch"] = named["num_update_steps_per_epoch"] * accumulation
        with self._sampler_state.epoch():
            self._original["_run_epoch"](**named)
        self._rest = None

    def _skip_batches(self, loader: Any, count: int) -> Any:
        return self._original["get_resumed_dataloader"](loader, count) if self._rest is None else self._rest
