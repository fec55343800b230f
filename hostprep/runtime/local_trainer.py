"""What a Trainer needs besides, in order to keep its checkpoints on each node."""

from typing import Any

from transformers import PreTrainedModel
from transformers.trainer_callback import TrainerCallback

from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.structure import structural_problem
from hostprep.runtime.local_storage import keep_state_on_each_node
from hostprep.runtime.reporter import Reporter


def save_on_each_node(trainer: Any, checkpoints: Checkpoints, reporter: Reporter) -> None:
    keep_state_on_each_node(trainer.accelerator, checkpoints, reporter)
    trainer.args.save_on_each_node = True
    if not trainer.is_deepspeed_enabled:
        # transformers 5.27 writes weights on rank 0 alone, whatever save_on_each_node says.
        PreTrainedModel.should_save_on_this_rank = lambda _model, is_main_process: is_main_process
    trainer.pop_callback(_CheckOwnPart)
    trainer.add_callback(_CheckOwnPart(checkpoints, reporter))


class _CheckOwnPart(TrainerCallback):  # type: ignore[misc]
    """Whatever else a library leaves out should be known now, and not at the first restart."""

    def __init__(self, checkpoints: Checkpoints, reporter: Reporter) -> None:
        self._checkpoints = checkpoints
        self._reporter = reporter

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpoints.ranks.gather("saved")
        if args.local_process_index == 0:
            checkpoint = self._checkpoints.path(state.global_step)
            if problem := structural_problem(checkpoint, state.global_step, self._checkpoints.sharers):
                self._reporter.say(
                    f"WARNING: {checkpoint} may not resume here ({problem}); use a shared folder"
                )
