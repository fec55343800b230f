"""Resuming a ZeRO checkpoint on another number of ranks, through DeepSpeed's universal format."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from hostprep.errors import RefusalError
from hostprep.protocol.manifest import list_files
from hostprep.runtime.adapters.deepspeed.engine import hookable_engine
from hostprep.runtime.adapters.deepspeed.shard_files import shard_holders
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.reporter import this_rank


@contextlib.contextmanager
def universal(checkpoints: Checkpoints, step: int) -> Iterator[Path]:
    """A folder to load in place of the checkpoint, which is left as it is."""
    this_rank().say("converting it to DeepSpeed's universal format")
    engine_class = hookable_engine({"load_universal_checkpoint": ()}, "resume on another number of ranks")
    converted = checkpoints.folder / ".universal"
    checkpoints.by_leader(lambda: _convert(checkpoints.path(step), converted))
    # Not through the configuration, which would hold for every later load too.
    original = engine_class.load_universal_checkpoint
    engine_class.load_universal_checkpoint = lambda _engine: True
    try:
        yield converted
    finally:
        engine_class.load_universal_checkpoint = original
    checkpoints.ranks.gather("loaded")
    checkpoints.by_leader(lambda: shutil.rmtree(converted))


def _convert(checkpoint: Path, converted: Path) -> None:
    tag = (checkpoint / "latest").read_text().strip()
    _require_all_shards(checkpoint / tag)
    shutil.rmtree(converted, ignore_errors=True)
    converted.mkdir()
    for entry in checkpoint.iterdir():
        if entry.name not in (tag, "latest_universal"):
            (converted / entry.name).symlink_to(entry)
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    command += [f"--input_folder={checkpoint / tag}", f"--output_folder={converted / tag}"]
    if status := subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
        shutil.rmtree(converted, ignore_errors=True)
        raise RefusalError(
            f"DeepSpeed could not convert {checkpoint} for another number of ranks (status {status}; its "
            "reason is in the log). Resume on as many as saved it.",
            "world-size-changed",
        )


def _require_all_shards(folder: Path) -> None:
    """The converter goes by the shards that it finds."""
    first = min(folder.glob("*model_states.pt"))
    saved_by = torch.load(str(first), map_location="cpu", mmap=True, weights_only=False)["dp_world_size"]
    if missing := sorted(set(range(saved_by)) - shard_holders(list_files(folder))):
        raise RefusalError(
            f"{folder} lacks the optimizer shards of rank(s) {', '.join(map(str, missing))} of {saved_by}. "
            "Bring them from the nodes that saved them.",
            "world-size-changed",
        )
