"""One TensorBoard folder and one Weights & Biases run for a run, however often it is launched."""

import os
import secrets
from pathlib import Path
from typing import Any

from transformers.integrations import TensorBoardCallback
from transformers.trainer_callback import ExportableState, TrainerCallback

from hostprep.errors import RefusalError
from hostprep.runtime.reporter import this_rank

TENSORBOARD = "tensorboard"


def require_wandb_login() -> None:
    """The Trainer would find out only once the model has loaded."""
    import wandb

    if os.environ.get("WANDB_MODE", "online") != "online":
        return
    try:
        wandb.login()
    except wandb.errors.UsageError as error:
        raise RefusalError(
            f"Weights & Biases: {error} List WANDB_API_KEY in the job's secrets, "
            "or set `WANDB_MODE: offline` in its env."
        ) from None


class OneRun(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Goes before the Trainer's own callbacks. Checkpoints hold its state, for a replaced node."""

    def __init__(self) -> None:
        self.run_id: str | None = None
        self._tensorboards: list[Any] = []

    def attach(self, trainer: Any) -> None:
        callbacks = trainer.callback_handler.callbacks
        self._tensorboards = [callback for callback in callbacks if isinstance(callback, TensorBoardCallback)]
        callbacks.insert(0, self)

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"run_id": self.run_id}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        self.run_id = saved["attributes"]["run_id"]
        if not state.is_world_process_zero:
            return
        for each in self._tensorboards:
            each.logging_dir = each.logging_dir or os.path.join(args.output_dir, TENSORBOARD)
            # Steps after the checkpoint are about to be taken again.
            each.tb_writer = each._SummaryWriter(each.logging_dir, purge_step=state.global_step + 1)
        if "wandb" in args.report_to:
            self._continue_wandb(Path(args.output_dir))

    def _continue_wandb(self, output_dir: Path) -> None:
        # The run's own id lasts through a crash before the first save, and ends with the run.
        run_ids = (stage.run_ids[0] for stage in this_rank().channel.stages())
        self.run_id = self.run_id or next(run_ids, secrets.token_hex(6))
        self.run_id = os.environ.setdefault("WANDB_RUN_ID", self.run_id)
        os.environ.setdefault("WANDB_RESUME", "allow")
        os.environ.setdefault("WANDB_DIR", str(output_dir))
