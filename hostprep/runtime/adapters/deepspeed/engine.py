"""DeepSpeed's engine: its weights, and its checkpoints on nodes that share no folder."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import torch

from hostprep.errors import RefusalError
from hostprep.runtime.adapters.compatibility import Methods, mismatch
from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.run.framework import Shard
from hostprep.runtime.versions import tested_requirement

_HOOKED: Methods = {
    "use_node_local_storage": (),
    "save_checkpoint": ("save_dir", "tag"),
    "_get_all_zero_checkpoint_names": ("load_dir", "tag", "bf16_mode"),
    "_get_mp_rank_zero_checkpoint_names": ("load_dir", "tag", "mp_rank", "dp_world_size", "bf16_mode"),
}


def zero3_shard(weight: Any) -> Shard | None:
    if not hasattr(weight, "ds_id"):
        return None
    # The first rank gets the beginning of each tensor.
    has_first_values = weight.ds_tensor is not None and torch.distributed.get_rank() == 0
    return Shard(weight.ds_tensor, torch.Size(weight.ds_shape), has_first_values)


def hookable_engine(methods: Methods, purpose: str) -> Any:
    """DeepSpeed's engine class. Without the hooks it would save or load a checkpoint wrongly."""
    from deepspeed import DeepSpeedEngine

    if problem := mismatch(DeepSpeedEngine, methods):
        raise RefusalError(
            f"this DeepSpeed cannot be made to {purpose}: {problem}. "
            f"Install '{tested_requirement('deepspeed')}'."
        )
    return DeepSpeedEngine


@functools.cache
def use_local_storage() -> None:
    """On the class, since the engine may or may not exist yet."""
    engine_class = hookable_engine(_HOOKED, "save on nodes that share no folder")
    engine_class.use_node_local_storage = lambda _engine: True

    @patch(engine_class, "_get_all_zero_checkpoint_names")
    def shard_names(original: Any, engine: Any, load_dir: str, tag: str, bf16_mode: bool) -> Any:
        """DeepSpeed 0.20 refuses to load unless it sees every rank's shard, though it reads only its own."""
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

    # Trainer leaves an adapter's frozen base out of a save only if the signature offers that.
    @patch(engine_class, "save_checkpoint")
    def save(
        original: Any, engine: Any, save_dir: str, tag: str | None = None, *more: Any, **named: Any
    ) -> Any:
        engine.save_non_zero_checkpoint |= engine.local_rank == 0  # decided when the engine was made
        saved = original(engine, save_dir, tag, *more, **named)
        if engine.local_rank == 0:  # DeepSpeed needs this file to load, and writes it on rank 0 alone
            Path(save_dir, "latest").write_text(tag or f"global_step{engine.global_steps}")
        return saved
