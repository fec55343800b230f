"""Checkpoints on nodes that share no folder, where each node can resume only from what it wrote itself."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from hostprep.errors import RefusalError
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.compatibility import Methods, hookable_engine
from hostprep.runtime.reporter import Reporter

_HOOKED: Methods = {
    "use_node_local_storage": (),
    "save_checkpoint": ("save_dir", "tag"),
    "_get_all_zero_checkpoint_names": ("load_dir", "tag", "bf16_mode"),
    "_get_mp_rank_zero_checkpoint_names": ("load_dir", "tag", "mp_rank", "dp_world_size", "bf16_mode"),
}


def keep_state_on_each_node(accelerator: Any, checkpoints: Checkpoints, reporter: Reporter) -> None:
    folder, kind = checkpoints.folder, accelerator.distributed_type.value
    if kind == "FSDP":
        raise RefusalError(
            f"FSDP resumes only from a folder that all nodes share, and they do not share {folder}. "
            "Use shared storage, or `deepspeed: zero3`."
        )
    firsts = checkpoints.ranks.gather(accelerator.is_local_main_process)
    if set(checkpoints.ranks.gather(sum(firsts[rank] for rank in checkpoints.sharers))) != {1}:
        raise RefusalError(
            f"only some of the ranks share {folder}. Use a folder that all nodes share, or a local one."
        )
    accelerator.project_configuration.save_on_each_node = True
    if kind == "DEEPSPEED":
        _have_deepspeed_use_local_storage()
    reporter.say(f"the nodes do not share {folder}, so each keeps its own part of a checkpoint")


@functools.cache
def _have_deepspeed_use_local_storage() -> None:
    """On the class, since the engine may or may not exist yet."""
    engine_class = hookable_engine(_HOOKED, "save on nodes that share no folder")
    original_names, original_save = engine_class._get_all_zero_checkpoint_names, engine_class.save_checkpoint

    def shard_names(engine: Any, load_dir: str, tag: str, bf16_mode: bool) -> Any:
        """DeepSpeed 0.20 refuses to load unless it sees every rank's shard, though it reads only its own."""
        if (names := original_names(engine, load_dir, tag, bf16_mode)) is not None:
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

    # Trainer leaves an adapter's frozen base out of a save only if the signature offers that.
    @functools.wraps(original_save)
    def save(engine: Any, save_dir: str, tag: str | None = None, *more: Any, **named: Any) -> Any:
        engine.save_non_zero_checkpoint |= engine.local_rank == 0  # decided when the engine was made
        saved = original_save(engine, save_dir, tag, *more, **named)
        if engine.local_rank == 0:  # DeepSpeed needs this file to load, and writes it on rank 0 alone
            Path(save_dir, "latest").write_text(tag or f"global_step{engine.global_steps}")
        return saved

    engine_class.use_node_local_storage = lambda _engine: True
    engine_class._get_all_zero_checkpoint_names = shard_names
    engine_class.save_checkpoint = save
