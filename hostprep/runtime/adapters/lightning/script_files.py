"""The files that the script's ModelCheckpoint writes, kept in step with the checkpoint that is resumed.

Only the first rank writes them, so its view counts.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from hostprep.protocol.manifest import list_files
from hostprep.runtime.adapters.lightning import layout, storage, whole_files
from hostprep.runtime.adapters.lightning.hooks import wrapped
from hostprep.runtime.adapters.lightning.later_files import LaterFiles
from hostprep.runtime.adapters.lightning.whole_files import is_local, link_or_copy
from hostprep.runtime.session import Session

_JOURNAL = ".hostprep-script-files"
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


class _Held(NamedTuple):
    """Where a checkpoint has one of the script's files."""

    step: int
    name: str
    first_path: str


def model_checkpoints(trainer: Any) -> list[Any]:
    """Those that watch a metric first."""
    found = [callback for callback in trainer.callbacks if hasattr(callback, "best_k_models")]
    return sorted(found, key=lambda callback: callback.monitor is None)


class ScriptFiles:
    def __init__(self, trainer: Any, session: Session) -> None:
        self.asks_for_save = False
        self.began_afresh = True  # and not from a file that the script named
        self._trainer, self._session = trainer, session
        self._checkpoints = session.checkpoints
        self._callbacks = model_checkpoints(trainer)
        self._later = LaterFiles(trainer, session)
        self._fresh: set[str] = set()  # written since the last checkpoint
        self._noted: set[str] = set()
        self._held: dict[str, _Held] = {}  # by the path that the script knows
        self._journal = self._read_journal() if trainer.is_global_zero else {}
        # Written by an earlier launch after the checkpoint from which this one goes on.
        self._abandoned = {
            path
            for path, entry in self._journal.items()
            if entry["stage"] == self._stage and entry["after"] >= (session.saved_step or 0)
        }

    def attach(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(wrapped(self._trainer, save_checkpoint=self._save_for_script))
        for callback in self._callbacks:
            hooks = wrapped(callback, file_exists=self._file_exists, check_monitor_top_k=self._check_metric)
            stack.enter_context(hooks)
        self._later.attach(self._callbacks, stack)

    def is_leftover(self, path: str) -> bool:
        """Whether the script asks to resume from what a lost launch wrote, or a run that was given up."""
        entry = self._journal.get(os.path.realpath(path))
        if entry is None:
            return False
        if entry["stage"][0] != self._stage[0]:
            return Path(path).name.startswith("last")
        return bool(entry["stage"] == self._stage and entry["began_afresh"])

    def write(self, step: int) -> None:
        """Lightning's part of the checkpoint."""
        checkpoints, folder, later = self._checkpoints, self._checkpoints.path(step), self._later
        groups = [paths for paths in map(self._fresh_of, self._callbacks) if paths]
        groups += [[path] for path in sorted(self._fresh.difference(*groups)) if later.is_file(path)]
        just_saved = [Path(each[0]) for each in groups]
        used = storage.write(self._trainer, folder, checkpoints.is_leader, just_saved, later)
        best = self._callbacks[0].best_model_path if self._callbacks else ""
        self._held = {path: where for path, where in self._held.items() if path not in self._fresh}
        for paths in groups:
            if Path(paths[0]) == used:
                self._held |= {path: _Held(step, layout.MODEL, path) for path in paths}
            elif paths[0] == best:
                later.link(Path(best), folder / layout.BEST)
                self._held[best] = _Held(step, layout.BEST, best)
        named = {path for callback in self._callbacks for path in _paths_in(vars(callback))}
        self._held = {path: where for path, where in self._held.items() if path in named}
        self._fresh, self.asks_for_save = set(), False

    def describe(self, step: int) -> int | None:
        """After `write`. Returns the step of the checkpoint that has the script's best file."""
        checkpoints, folder = self._checkpoints, self._checkpoints.path(step)
        best = self._callbacks[0].best_model_path if self._callbacks else ""
        own = {
            "best_step": self._held[best].step if best in self._held else None,
            "held": self._held,
            "last_saves": {
                each.state_key: [each._last_global_step_saved, str(each._last_checkpoint_saved)]
                for each in self._callbacks
            },
        }
        state: dict[str, Any] = checkpoints.ranks.gather(own)[0]
        if checkpoints.is_leader:
            self._session.saves.writes.then(
                folder / layout.STATE,
                lambda: layout.write_state(folder, state | {"files": sorted(list_files(folder))}),
            )
        return state["best_step"]  # type: ignore[no-any-return]

    def put_back(self, folder: Path, callback_states: dict[str, Any]) -> None:
        """Before the callbacks load. With a logger's next version, they would forget their best files."""
        saved = layout.read_state(folder)
        self._held = {path: _Held(*held) for path, held in saved["held"].items()}
        for callback in self._callbacks:
            if not (state := callback_states.get(callback.state_key)):
                continue
            own = self._bring_to(str(callback.dirpath), state) if self._trainer.is_global_zero else {}
            moved = self._checkpoints.ranks.gather(own)[0]
            self._held |= {new: self._held[old] for old, new in moved.items() if old in self._held}
            state |= {key: moved.get(state[key], state[key]) for key in _PATHS}
            state["best_k_models"] = {moved.get(path, path): k for path, k in state["best_k_models"].items()}
            state["dirpath"] = callback.dirpath
            step, path = saved["last_saves"].get(callback.state_key, (0, ""))
            # With save_last="link", last.ckpt would lead to a file that this machine does not have.
            is_there = self._checkpoints.ranks.gather(os.path.exists(moved.get(path, path)))[0]
            callback._last_global_step_saved = step
            callback._last_checkpoint_saved = moved.get(path, path) if is_there or not is_local(path) else ""
            best = state["best_model_path"]
            if self._trainer.is_global_zero and best and is_local(best) and not os.path.exists(best):
                self._session.reporter.warn_once(f"the script's best checkpoint, {best}, is gone")

    @property
    def _stage(self) -> list[Any]:
        return [self._checkpoints.owner.run_id, self._checkpoints.owner.stage]

    def _bring_to(self, dirpath: str, state: dict[str, Any]) -> dict[str, str]:
        """The new path of each file. Folders of shards, and files in a bucket, stay where they are."""
        moved = {}
        for old in filter(is_local, _paths_in(state) if is_local(dirpath) else ()):
            source = new = Path(old)
            if new.is_relative_to(state["dirpath"]):
                new = Path(dirpath, new.relative_to(state["dirpath"]))
            held = self._held.get(old)
            if held and (kept := self._checkpoints.path(held.step) / held.name).is_file():
                source = kept
                # Loading it, as test() does, sets best_model_path to what it was then.
                if old == state["best_model_path"] and not os.path.exists(held.first_path):
                    with contextlib.suppress(OSError):
                        link_or_copy(kept, Path(held.first_path))
            if not source.is_file():
                continue
            if not new.exists() or os.path.realpath(new) in self._abandoned:
                link_or_copy(source, new)
            elif not new.samefile(source):
                continue
            moved[old] = str(new)
        return moved

    def _fresh_of(self, callback: Any) -> list[str]:
        """Its files of one save, the best first."""
        paths = [
            path for path in _paths_in(vars(callback)) if path in self._fresh and self._later.is_file(path)
        ]
        return [*paths, callback.last_model_path] if paths and callback.save_last == "link" else paths

    def _save_for_script(self, original: Any, filepath: Any, *more: Any, **named: Any) -> None:
        path, session = str(filepath), self._session
        with session.reporter.during("save"):
            if sys.exc_info()[1] is None:  # or the other ranks may not come
                session.wait_for_disk_space()
            if self._trainer.is_global_zero and is_local(filepath):
                self._note(os.path.realpath(path))
            whole_files.written.discard(path)
            original(filepath, *more, **named)
        self.asks_for_save = True
        if path in whole_files.written:
            whole_files.written.remove(path)
            self._fresh.add(path)

    def _check_metric(self, original: Any, *positional: Any, **named: Any) -> Any:
        """A run whose metric has stopped improving still needs something newer to resume from."""
        self.asks_for_save = True
        return original(*positional, **named)

    def _file_exists(self, original: Any, filepath: str, trainer: Any) -> Any:
        """Or the script would write last-v1.ckpt, and leave a stale last.ckpt for its user."""
        exists = original(filepath, trainer) and os.path.realpath(filepath) not in self._abandoned
        return trainer.strategy.broadcast(exists)

    def _note(self, path: str) -> None:
        self._abandoned.discard(path)
        if path not in self._noted:  # so that a new run sets it aside
            self._noted.add(path)
            self._session.reporter.channel.note_save(Path(path))
        after = self._session.saved_step or 0
        entry = {"path": path, "stage": self._stage, "after": after, "began_afresh": self.began_afresh}
        with open(self._checkpoints.folder / _JOURNAL, "a") as journal:
            journal.write(f"\n{json.dumps(entry)}")

    def _read_journal(self) -> dict[str, dict[str, Any]]:
        """The last entry of each path."""
        path, entries = self._checkpoints.folder / _JOURNAL, {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # cut short by a crash
                entry = json.loads(line)
                entries[entry["path"]] = entry
        return entries


def _paths_in(state: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(filter(None, [*(state[key] for key in _PATHS), *state["best_k_models"]])))
