"""Checkpoints on nodes that share no folder, where each node can resume only from what it wrote itself."""

import os
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.trainer_callback import TrainerCallback

from .checkpoints import Checkpoints
from .manifest import RefusalError
from .reporter import Reporter
from .structure import structural_problem


def save_on_each_node(trainer: Any, checkpoints: Checkpoints, reporter: Reporter) -> None:
    firsts = checkpoints.ranks.gather(trainer.args.local_process_index == 0)
    if set(checkpoints.ranks.gather(sum(firsts[rank] for rank in checkpoints.sharers))) != {1}:
        raise RefusalError(
            f"only some of the ranks share {checkpoints.folder}. "
            "Use a folder that all nodes share, or a local one."
        )
    trainer.args.save_on_each_node = True
    if trainer.is_deepspeed_enabled:
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        config.setdefault("checkpoint", {})["use_node_local_storage"] = True
        _need_only_own_zero_shard()
    elif not trainer.is_fsdp_enabled:
        # transformers 5.27 writes weights on rank 0 alone, whatever save_on_each_node says.
        PreTrainedModel.should_save_on_this_rank = lambda _model, is_main_process: is_main_process
    trainer.pop_callback(_CompleteOwnPart)
    trainer.add_callback(_CompleteOwnPart(trainer, checkpoints, reporter))
    reporter.say(f"the nodes do not share {checkpoints.folder}, so each keeps its own part of a checkpoint")


def _need_only_own_zero_shard() -> None:
    """DeepSpeed 0.20 refuses to load unless it sees every rank's shard, though a rank reads only its own."""
    from deepspeed import DeepSpeedEngine

    original = DeepSpeedEngine._get_all_zero_checkpoint_names

    def shard_names(engine: Any, load_dir: str, tag: str, bf16_mode: bool) -> Any:
        if (names := original(engine, load_dir, tag, bf16_mode)) is not None:
            return names
        names = engine._get_mp_rank_zero_checkpoint_names(
            load_dir=load_dir,
            tag=tag,
            mp_rank=engine.checkpoint_mp_rank,
            dp_world_size=engine.loaded_checkpoint_dp_world_size,
            bf16_mode=bf16_mode,
        )
        own = torch.distributed.get_rank(engine.optimizer.dp_process_group)
        return names if own < len(names) and os.path.exists(names[own]) else None

    DeepSpeedEngine._get_all_zero_checkpoint_names = shard_names


class _CompleteOwnPart(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, checkpoints: Checkpoints, reporter: Reporter) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._reporter = reporter

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpoints.ranks.gather("saved")
        if args.local_process_index != 0:
            return
        checkpoint = self._checkpoints.path(state.global_step)
        if self._trainer.is_deepspeed_enabled:
            # DeepSpeed needs this file to load, and writes it on rank 0 alone even with node-local storage.
            tag, latest = f"global_step{self._trainer.model_wrapped.global_steps}", checkpoint / "latest"
            if (checkpoint / tag).is_dir() and not latest.exists():
                latest.write_text(tag)
        # Whatever else a library leaves out should be known now, and not at the first restart.
        problem = structural_problem(checkpoint, state.global_step, self._checkpoints.sharers)
        if problem is not None and not args.save_only_model:
            self._reporter.say(f"WARNING: {checkpoint} may not resume here ({problem}); use a shared folder")
