"""torch's and safetensors' ways to save: each call is seen, and a kill cannot tear its file.

It is imported while torch itself is.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hostprep.protocol.checkpoint_folder import step_of
from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.background import readers
from hostprep.runtime.background.writes import Writes, writes_for
from hostprep.runtime.checkpoints import overwrites
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.script_watch import this_script
from hostprep.runtime.standby.launch import at_launch


def hook_save(module: Any) -> None:
    at_launch(lambda: this_script().watch_files())
    _hook_writer(module, "save", "f", _defer_archive)


def hook_safetensors(module: Any) -> None:
    _hook_writer(module, "save_file", "filename", _defer_tensors)


def hook_safetensors_reader(module: Any) -> None:
    """It opens files without Python, so no audit event shows that."""
    original = module.safe_open

    class Waiting(type):
        def __call__(cls, filename: Any, *more: Any, **named: Any) -> Any:
            readers.before_reading(filename)
            return original(filename, *more, **named)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    module.safe_open = Waiting("safe_open", (), {"__doc__": original.__doc__, "__module__": module.__name__})


def hook_distributed_checkpoint(module: Any) -> None:
    for name in ("save", "save_state_dict"):
        if hasattr(module, name):
            patch(module, name)(as_one_save)
    if hasattr(module, "async_save"):
        patch(module, "async_save")(_save_in_background)


def as_one_save(original: Any, *positional: Any, **named: Any) -> Any:
    """For a call that writes several files."""
    if _is_in_session():
        return original(*positional, **named)
    with this_script().call():
        return original(*positional, **named)


def _save_in_background(original: Any, *positional: Any, **named: Any) -> Any:
    if _is_in_session():
        return original(*positional, **named)
    # Another process may do the writing, and it knows nothing of the steps.
    folder = _path_of(named.get("checkpoint_id") or getattr(named.get("storage_writer"), "path", None))
    with (script := this_script()).call(folder and folder / ".metadata"):
        response = original(*positional, **named)
        script.await_in_background(getattr(response, "upload_completion", response))
    return response


def _defer_archive(writes: Writes, _: Any, path: Path, saved: Any, options: dict[str, Any]) -> bool:
    from hostprep.runtime.adapters.torch.staging import stage_archive

    if staged := stage_archive(writes, saved, **options):
        writes.submit_new_file(path, lambda: staged.write(str(path)), staged.buffer)
    return bool(staged)


def _defer_tensors(writes: Writes, save: Any, path: Path, saved: Any, options: dict[str, Any]) -> bool:
    from hostprep.runtime.adapters.torch.staging import stage_tensors

    if staged := stage_tensors(writes, saved):
        writes.submit_new_file(path, partial(save, staged[1], str(path), **copy.deepcopy(options)), staged[0])
    return bool(staged)


def _hook_writer(module: Any, name: str, keyword: str, defer: Callable[..., bool]) -> None:
    @patch(module, name)
    def save(original: Any, *positional: Any, **named: Any) -> Any:
        target = positional[1] if len(positional) > 1 else named.get(keyword)
        is_named = isinstance(target, (str, os.PathLike))
        if (path := _path_of(target if is_named else getattr(target, "name", None))) is None:
            return original(*positional, **named)
        this_rank().channel.note_save(path)
        readers.before_writing(path)
        if _is_in_session() and any(step_of(folder) is not None for folder in path.absolute().parents):
            writes = writes_for(path) if is_named and len(positional) == 2 else None
            if writes and defer(writes, original, path.absolute(), positional[0], named):
                return None
            return original(*positional, **named)  # the session seals it
        with (
            this_script().call(path),
            overwrites.drafted(path) if is_named else contextlib.nullcontext() as draft,
        ):
            if draft and len(positional) > 1:
                positional = (positional[0], str(draft), *positional[2:])
            elif draft:
                named[keyword] = str(draft)
            return original(*positional, **named)


def _path_of(value: Any) -> Path | None:
    return Path(os.fsdecode(value)) if isinstance(value, (str, os.PathLike)) else None


def _is_in_session() -> bool:
    return this_rank().has_session and this_rank().heartbeat.stage == "training"
