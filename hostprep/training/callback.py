"""What happens during one train() call: progress, sealing, pruning and the agreed stop."""

import math
from pathlib import Path
from typing import Any

from transformers.trainer_callback import TrainerCallback

from .channel import Activity
from .checkpoints import Checkpoints, step_of
from .ranks import TorchRanks
from .reporter import Reporter


class HostprepCallback(TrainerCallback):  # type: ignore[misc]
    """Added last, so that a checkpoint is sealed after the script's own callbacks have changed it."""

    def __init__(
        self,
        trainer: Any,
        checkpoints: Checkpoints,
        reporter: Reporter,
        train_call: int,
        sealed_step: int | None,
    ) -> None:
        self._trainer = trainer
        self._save = trainer._save_checkpoint
        self._evaluate = trainer.evaluate
        self._ranks = TorchRanks(trainer.args.device)
        self._checkpoints = checkpoints
        self._reporter = reporter
        self._train_call = train_call
        self._sealed_step = sealed_step
        self._stopping = False

    def attach(self) -> None:
        self._trainer.add_callback(self)
        self._trainer._save_checkpoint = self._save_without_pruning
        self._trainer.evaluate = self._evaluate_at_leisure

    def detach(self) -> None:
        self._trainer.remove_callback(self)
        self._trainer._save_checkpoint = self._save
        self._trainer.evaluate = self._evaluate
        if vars(self._trainer).get("get_batch_samples") is _no_batches:
            del self._trainer.get_batch_samples

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._sealed_step is not None and state.global_step >= state.max_steps:
            # Trainer looks at max_steps only after a step, so it would take one too many.
            self._trainer.get_batch_samples = _no_batches
            control.should_training_stop = True
            self._reporter.say(
                f"all {state.max_steps} steps are done already; running the rest of the script"
            )
        self._report(state)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._reporter.beat(self._reporter.report.activity or "start")

    on_prediction_step = on_substep_end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._reporter.beat(_between_steps(state))
        self._report(state)
        self._stopping = self._stop_agreed()
        # At the end of an epoch the save waits for on_epoch_end, so that its evaluation is not skipped.
        if self._stopping and not float(state.epoch).is_integer():
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stopping:
            control.should_save = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if isinstance(loss := logs.get("loss"), float):
            self._reporter.report.loss = loss if math.isfinite(loss) else None  # JSON has no NaN
            self._report(state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if step != self._sealed_step:
            self._reporter.beat("save")
            self._checkpoints.seal(step, self._train_call)
            self._sealed_step = step
            self._report(state)
            if (args.save_total_limit or 0) > 0:
                best = step_of(Path(state.best_model_checkpoint or ""))
                self._checkpoints.prune(args.save_total_limit, keep={step} if best is None else {step, best})
        # A request that came during a full save need not wait for another step.
        if self._stopping or (not args.save_only_model and self._stop_agreed()):
            self._reporter.end("stopped")
        self._reporter.beat(_between_steps(state))

    def _evaluate_at_leisure(self, *positional: Any, **named: Any) -> Any:
        with self._reporter.during("start"):
            return self._evaluate(*positional, **named)

    def _save_without_pruning(self, *positional: Any, **named: Any) -> None:
        args, step = self._trainer.args, self._trainer.state.global_step
        if step == self._sealed_step:
            return  # writing it again would put a good checkpoint at risk
        self._reporter.beat("save")
        self._checkpoints.begin_save(step)
        limit, only_model = args.save_total_limit, args.save_only_model
        args.save_total_limit, args.save_only_model = None, only_model and not self._stopping
        try:
            self._save(*positional, **named)
        finally:
            args.save_total_limit, args.save_only_model = limit, only_model

    def _stop_agreed(self) -> bool:
        return self._ranks.any(self._reporter.channel.stop_requested())

    def _report(self, state: Any) -> None:
        report = self._reporter.report
        report.step, report.max_steps = state.global_step, state.max_steps
        if self._sealed_step is not None:
            report.checkpoint = str(self._checkpoints.path(self._sealed_step))
        self._reporter.send()


def _between_steps(state: Any) -> Activity:
    """Before the first step's end it compiles and skips data; after the last it may load the best model."""
    return "step" if state.global_step < state.max_steps else "start"


def _no_batches(*_: Any, **__: Any) -> tuple[list[Any], None]:
    return [], None
