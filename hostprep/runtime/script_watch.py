"""A script that no session drives: its optimizer's steps, and the saves that it makes by itself.

A save is whole once training goes on, since no rank can end a step before every rank has left its save.
This module is imported while torch itself is.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hostprep.protocol.heartbeat import SaveInProgress
from hostprep.protocol.resume_pattern import ResumePattern
from hostprep.runtime.checkpoints import overwrites
from hostprep.runtime.checkpoints.file_formats import is_torch_archive
from hostprep.runtime.checkpoints.snapshots import Snapshots, is_state, without_numbers
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.script_progress import ScriptProgress
from hostprep.runtime.standby import launch

_DELETIONS = ("os.remove", "shutil.rmtree")
_FILE_EVENTS = frozenset(("open", "os.rename", "os.link", *_DELETIONS))
_LONGEST_PAUSE_SECONDS = 60  # within one save


class ScriptWatch:
    def __init__(self) -> None:
        self._channel = this_rank().channel
        config = self._channel.runtime_config()
        self._state_dir = os.path.join(config.job.state_dir, "")
        self._pattern = ResumePattern(config.job) if config.job.resume_checkpoints else None
        self._snapshots = Snapshots(self._pattern) if self._pattern else None
        self._first_step = self._snapshots.last().step if self._snapshots else 0
        self.progress = ScriptProgress(config, self._first_step)
        self.has_optimizer = False
        self.are_weights_finite: Callable[[], bool] = lambda: True
        self.world_size: Callable[[], int] = lambda: 1
        self._prunes = bool(self._pattern and config.job.keep)
        self._awaits_reading = bool(self._pattern and config.state.checkpoint)
        self._forget_saves()
        os.register_at_fork(after_in_child=self._forget_saves)
        atexit.register(self._leave)

    def watch_files(self) -> None:
        """Through an audit hook, which sees the writes of every Python library."""

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _FILE_EVENTS and not getattr(self._own_work, "is_on", False):
                (self._see_deletion if event in _DELETIONS else self._see_event)(event, arguments)

        sys.addaudithook(hook)

    @contextlib.contextmanager
    def call(self, path: Path | None = None) -> Iterator[None]:
        """Around a library's call that saves. They may nest."""
        with self._bookkeeping():
            self._collect_background()
            self._end_earlier_save()
            if path:
                self._note_write(Path(os.path.realpath(path)))
        with self._bookkeeping():
            self._calls += 1
            self._publish()
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            with self._bookkeeping():
                self._end_call(has_failed)

    def await_in_background(self, future: Any) -> None:
        """The present call lasts until then."""
        with self._bookkeeping():
            self._calls += 1
            self._background.append(future)
        future.add_done_callback(lambda _: self._collect_background())

    def see_step(self, is_new_step: bool, stored_step: Callable[[], int | None] = lambda: None) -> None:
        """Some optimizer has stepped. With several, not each begins a new step."""
        if self._save and not self._calls:
            with self._bookkeeping():
                self._end_save()
        if is_new_step:
            self.progress.count(stored_step)
            if self._pattern and self.progress.is_reporting and (target := self._pattern.moved_link()):
                self.progress.refuse_link(target)

    def _forget_saves(self) -> None:
        self._lock, self._own_work = threading.RLock(), threading.local()
        self._save: SaveInProgress | None = None
        self._written: set[Path] = set()  # files under the pattern, in this save
        self._overwritten: set[Path] = set()
        self._background: list[Any] = []  # futures
        self._calls = self._serial = 0
        self._last_write = 0.0
        self._has_failed = self._is_secured = False

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """Its own writes are not the script's, and its failures are not the script's either."""
        with self._lock:
            was_on, self._own_work.is_on = getattr(self._own_work, "is_on", False), True
            try:
                yield
            except Exception as error:
                print(f"hostprep: WARNING: cannot protect a save: {error!r}\n", end="", flush=True)
            finally:
                self._own_work.is_on = was_on

    def _collect_background(self) -> None:
        """Also before the next call, since a script may learn of the end sooner than the callback does."""
        with self._bookkeeping():
            for future in [each for each in self._background if each.done()]:
                self._background.remove(future)
                self._end_call(has_failed=future.cancelled() or future.exception() is not None)

    def _end_call(self, has_failed: bool) -> None:
        self._calls, self._last_write = self._calls - 1, time.monotonic()
        self._has_failed |= has_failed
        self._end_earlier_save()
        if self._save and not self._calls:
            self._settle_overwrites()
            self._snapshot(is_final=False)
            self._publish()
        self.progress.see_saving(bool(self._calls))

    def _end_earlier_save(self) -> None:
        """One that was still being written when training went on."""
        if self._save and self._save.step < self.progress.step and not self._calls:
            self._end_save()

    def _see_deletion(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A script that prunes by itself must not fail over a checkpoint that `keep` has taken already."""
        if (
            self._prunes
            and isinstance(arguments[0], (str, os.PathLike))
            and not os.path.lexists(arguments[0])
        ):
            with self._bookkeeping():
                path = Path(os.path.realpath(arguments[0]))
                if self._pattern and self._pattern.match_of(path) == path and path.parent.is_dir():
                    path.touch() if event == "os.remove" else path.mkdir()

    def _see_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        named, flags = (arguments[0], arguments[2]) if event == "open" else (arguments[1], os.O_WRONLY)
        is_write = flags & (os.O_WRONLY | os.O_RDWR)
        is_of_interest = (self._pattern or flags & os.O_TRUNC) if is_write else self._awaits_reading
        if not is_of_interest or not isinstance(named, (str, bytes, os.PathLike)):
            return
        if event == "os.rename" and os.path.islink(arguments[0]):  # such as a new `latest`
            return
        # A heartbeat is written under a lock, which the bookkeeping may be waiting for.
        if (name := os.fsdecode(named)).startswith(self._state_dir) or overwrites.DRAFT_PREFIX in name:
            return
        with self._bookkeeping():
            path = Path(os.path.realpath(name))
            match = self._pattern and self._pattern.match_of(path)
            if match and not flags & os.O_WRONLY and self._awaits_reading:
                self._awaits_reading = False
                self._channel.note_reading()
            if is_write and match:
                self._end_earlier_save()
                self._note_write(path)
                if event == "open" and path.is_file() and path.stat().st_nlink > 1:
                    overwrites.unlink_from_others(path, keeps_content=not flags & os.O_TRUNC)
            elif flags & os.O_TRUNC and _may_be_kept(path):
                self._channel.note_save(path)
                overwrites.keep_previous(path)
                self._overwritten.add(path)
                self._publish()

    def _note_write(self, path: Path) -> None:
        match = self._pattern and self._pattern.match_of(path)
        if not match or not is_state(path, match):
            # A note, such as the step in JSON, may end a save that looked whole.
            if match and self._is_secured and self.has_optimizer:
                self._is_secured = False
                self._publish()
            return
        if self._written and not self._calls and self._is_another_save(path, match):
            self._end_save()
            self.progress.step += self.has_optimizer
        self._last_write = time.monotonic()
        if not self._written:
            self.progress.require_reading()
            self._channel.note_own_save()
        self._written.add(path)
        self._is_secured = False
        self._publish()

    def _is_another_save(self, path: Path, match: Path) -> bool:
        """For a script that shows no steps: it updates its weights by hand, or replays a CUDA graph."""
        is_repeated = self._is_secured or any(
            without_numbers(str(path)) == without_numbers(str(at)) for at in self._written
        )
        if self.has_optimizer or self.world_size() > 1:
            return is_repeated and time.monotonic() - self._last_write > _LONGEST_PAUSE_SECONDS
        is_other_match = self._save is not None and str(match) not in self._save.matches
        return self._is_secured or path in self._written or (is_other_match and is_repeated)

    def _publish(self) -> None:
        pattern, save = self._pattern, self._save
        # Without steps, nothing groups the calls into saves, and a stop waits only for the present one.
        if save is None or not (self._calls or self._written or self.progress.has_stepped):
            self._serial += 1
        matches = sorted({str(pattern.match_of(path)) for path in self._written}) if pattern else []
        step = save.step if save and save.matches else self.progress.step + (not self.has_optimizer)
        is_owed = bool(matches) and step > self._first_step and not (self._is_secured or self._has_failed)
        is_writing = bool(self._calls)
        self._save = SaveInProgress(self._serial, step, matches, self.world_size(), is_writing, is_owed)
        if self._save != save:
            self._channel.announce_save(self._save)
        self.progress.see_saving(bool(self._calls))

    def _end_save(self, is_leaving: bool = False) -> None:
        self._settle_overwrites()
        if not self._snapshot(is_final=True, is_leaving=is_leaving):
            return
        if self._written and not self.has_optimizer:
            self.progress.step += 1
        self._save, self._written, self._has_failed, self._is_secured = None, set(), False, False
        self._channel.announce_save(None)

    def _snapshot(self, is_final: bool, is_leaving: bool = False) -> bool:
        """Returns False while the save is still being written."""
        snapshots, announced = self._snapshots, self._save
        # A save before the first step holds nothing new, or not even what the script is about to load.
        if not (snapshots and announced and self._written) or announced.step <= self._first_step:
            return True
        if self._has_failed:
            return True
        if self._written & overwrites.open_for_writing():
            return False
        try:
            save = snapshots.current(announced.step, self._written, announced.world_size)
            if snapshots.is_being_written(save) or (is_leaving and snapshots.lacks_files(save)):
                return False
            if not (is_final or snapshots.is_known_whole(save)):
                return False
        except FileNotFoundError:  # another rank is renaming or pruning
            return False
        snapshots.take(dataclasses.replace(save, is_finite=self.are_weights_finite()), is_final)
        self._is_secured = True
        if save.paths:
            self.progress.see_saved()
        return True

    def _settle_overwrites(self) -> None:
        if self._overwritten:
            still_open = overwrites.open_for_writing()
            for path in self._overwritten - still_open:
                overwrites.settle(path)
            self._overwritten &= still_open

    def _leave(self) -> None:
        """A script may save and exit when it is told to stop. Only a lone rank knows that to be all."""
        is_orderly = not hasattr(sys, "last_value") and not self._calls
        if self._save and is_orderly and self._save.world_size == 1:
            with self._bookkeeping():
                self._end_save(is_leaving=True)
        self.progress.end()


def _may_be_kept(path: Path) -> bool:
    may_change = path.is_file() and os.access(path, os.R_OK | os.W_OK) and os.access(path.parent, os.W_OK)
    return may_change and is_torch_archive(path) and path not in overwrites.open_for_writing()


@functools.cache
def this_script() -> ScriptWatch:
    assert not launch.is_standing_by, "it would know the attempt before"
    return ScriptWatch()
