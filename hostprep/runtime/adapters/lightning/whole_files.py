"""Files that appear whole or not at all, and are never written in place, since checkpoints link to them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

written: set[str] = set()  # by `write_whole`, until someone takes note


def is_local(path: Any) -> bool:
    return isinstance(path, (str, os.PathLike)) and "://" not in str(path)


def write_whole(original: Any, plugin: Any, checkpoint: Any, path: Any, *more: Any, **named: Any) -> None:
    """In place of TorchCheckpointIO.save_checkpoint, whose own draft may lie on another file system."""
    if (target := regular_file(path)) is None:
        original(plugin, checkpoint, path, *more, **named)
        return
    through_draft(target, lambda draft: original(plugin, checkpoint, str(draft), *more, **named))
    written.add(str(path))


def regular_file(path: Any) -> Path | None:
    """Where it is or will be, unless that is a bucket, a pipe or the like."""
    target = Path(os.path.realpath(os.path.expanduser(path))) if is_local(path) else None
    return None if target is None or (target.exists() and not target.is_file()) else target


def through_draft(target: Path, write: Callable[[Path], object]) -> None:
    draft = _draft_of(target)
    try:
        draft.unlink(missing_ok=True)
        write(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(target)
    draft.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), draft)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, draft)
    draft.replace(target)
    draft.unlink(missing_ok=True)  # a rename does nothing if both are the same file


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.draft")
