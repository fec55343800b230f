"""A session's saves: when one is due, and its way from the framework's call to the seal.

Every rank makes the same calls in the same order.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hostprep.protocol.manifest import IS_EXTRA, Manifest
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.background import readers
from hostprep.runtime.background.worker import Worker
from hostprep.runtime.background.writes import Writes
from hostprep.runtime.checkpoints.disk_space import DiskSpace
from hostprep.runtime.checkpoints.extra_saves import ExtraSaves
from hostprep.runtime.checkpoints.finalizer import Finalizer
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.save_interval import SaveTimer
from hostprep.runtime.ranks import StoreRanks
from hostprep.runtime.reporter import this_rank

_SAVE_SECONDS = "save_seconds"  # in a manifest's progress
# Beside 16-bit weights, Adam's checkpoint has a master copy and two moments.
_WITH_OPTIMIZER = 8


class Saves:
    def __init__(
        self,
        config: RuntimeConfig,
        checkpoints: Checkpoints,
        ranks: StoreRanks,
        finalizer: Finalizer,
        least_size: int,
    ) -> None:
        job, state = config.job, config.state
        self.writes = Writes(is_on=job.background and not state.is_short_of_memory)
        self.is_in_extra_save = self._was_extra = False
        self.objection: Callable[[], str] = lambda: ""  # why extra saves would disturb this script
        self._checkpoints, self._finalizer, self._least_size = checkpoints, finalizer, least_size
        self._reporter = this_rank()
        self._is_timed_by_user, self._is_in_background = bool(job.save_every), job.background
        self._extra = ExtraSaves(checkpoints, ranks, job.adds_saves and not state.extra_save_failed)
        self._disk_space = DiskSpace(checkpoints, least_size)
        nodes, restarts = int(os.environ.get("HOSTPREP_NODES", "1")), [each["time"] for each in state.history]
        self._timer = SaveTimer("auto" if self._extra.is_on else job.save_every, nodes, restarts)
        self._sealed = finalizer.sealed()
        self._meeter, self._writers = Worker("hostprep-meeter"), ranks.subtopic("writers")
        self._step, self._began, self._waited = 0, 0.0, 0.0
        self._may_defer = self._is_writing = False

    @property
    def adds_some(self) -> bool:
        return self._extra.is_on

    def take_over(self, sealed: Manifest) -> None:
        self._was_extra = sealed.is_extra
        self._timer.save_seconds = (sealed.progress or {}).get(_SAVE_SECONDS)

    def begin_training(self) -> None:
        if self._extra.is_on:
            self._timer.begin_again()

    def is_time(self) -> bool:
        """By this rank's clock."""
        return self._timer.is_due(is_writing=not self._sealed.is_set())

    def is_due(self, is_time: bool, is_last_step: bool, lacks_last_save: bool) -> bool:
        """`is_time` is all ranks' vote. A run that has checkpoints must have one of its end."""
        if self._is_timed_by_user:
            return is_time or is_last_step
        if not (is_time or (is_last_step and lacks_last_save)):
            return False
        self._sealed.wait()  # by then all ranks know whether the last one has failed
        if not self._extra.is_on or self._extra.is_objected_to(self.objection()):
            return False
        has_room = self._extra.have_room(self._finalizer.last_size or _WITH_OPTIMIZER * self._least_size)
        if not has_room:
            self._timer.begin_again()
        return has_room

    def wait_for_disk_space(self, keep: set[int], is_stopping: Callable[[], bool]) -> None:
        finalizer = self._finalizer
        self._disk_space.wait_for(finalizer.last_size, is_stopping, lambda: finalizer.drop_extra_saves(keep))

    def wait_for_last(self) -> None:
        began = time.monotonic()
        self._finalizer.sealed().wait()
        self._finalizer.raise_failure()
        self._waited = time.monotonic() - began

    def begin(self, step: int, is_extra: bool, may_defer: bool) -> None:
        """After `wait_for_last`, whose time counts towards this save's cost."""
        self._step, self._began = step, time.monotonic() - self._waited
        self._may_defer, self._is_writing = may_defer and self._is_in_background, True
        self.is_in_extra_save = self._reporter.heartbeat.is_in_extra_save = is_extra
        if is_extra:
            self._reporter.send()
        self.writes.begin_save(step)
        self._checkpoints.begin_save(step)
        self.writes.are_optional = is_extra

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Around the framework's own code, whose writes into the checkpoint may be left to a thread."""
        with contextlib.ExitStack() as stack:
            if self._may_defer and self._is_writing:
                stack.enter_context(self.writes.deferring(self._checkpoints.path(self._step)))
            yield

    def end_writing(self) -> None:
        """From here on, whatever reads the checkpoint waits for the files of all ranks."""
        if not self._is_writing:
            return
        self._is_writing, finalizer, checkpoints = False, self._finalizer, self._checkpoints
        self.writes.are_optional = False
        finalizer.await_writes(self.writes, self._step, self._extra.give_up)
        written = finalizer.sealed()

        def wait() -> None:
            written.wait()
            finalizer.raise_failure()

        if self._may_defer:
            readers.hold_checkpoint(checkpoints.path(self._step), written, wait)

    def hold_on_all_ranks(self, path: Path) -> None:
        """A file outside the checkpoint, which another rank may still be writing."""
        own = self.writes.done()
        self._meeter.submit(own.wait)
        self._meeter.submit(lambda: self._writers.gather(None))
        written = self._meeter.done()
        readers.hold_file(path, written, written.wait)

    def attempt(self, work: Callable[[], object]) -> bool:
        """A part of the save. False if it was an extra one that has failed, and of which nothing is left."""
        if not self.is_in_extra_save:
            work()
            return True

        def settle() -> None:
            self._await_writes()
            self.is_in_extra_save = False
            self._reporter.mark_alive("step")

        return self._extra.succeeds(self._step, work, settle)

    def seal(self, step: int, progress: dict[str, Any], **facts: Any) -> None:
        self.end_writing()
        if self._step == step:  # or the framework has saved by some other way
            self._timer.save_seconds = round(time.monotonic() - self._began, 3)
        self._was_extra, self.is_in_extra_save = self.is_in_extra_save, False
        self._timer.begin_again()
        progress = progress | {IS_EXTRA: self._was_extra, _SAVE_SECONDS: self._timer.save_seconds}
        self._finalizer.seal(step, progress, **facts)
        self._sealed = self._finalizer.sealed()

    def require_no_trace(self, are_weights_unchanged: bool) -> None:
        """Of an extra save. The old weights are gone, so the job restarts, and then has no such saves."""
        if all(self._checkpoints.ranks.gather(are_weights_unchanged)):
            return
        self._reporter.say("the script's code has changed the weights during a save that hostprep had added")
        self._await_writes()
        self._checkpoints.discard(self._step)
        # An exception would let the script publish those weights.
        self._reporter.sign_in("raised")
        sys.stdout.flush()
        os._exit(1)

    def _await_writes(self) -> None:
        self.end_writing()
        self._finalizer.sealed().wait()

    def hand_to_script(self, step: int) -> None:
        if self._was_extra:
            self._was_extra = False
            self._finalizer.hand_to_script(step)
