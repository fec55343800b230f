"""What becomes of a saved checkpoint while training goes on: it is sealed, copied, and older ones go."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.manifest import IS_EXTRA, Manifest, manifest_if_any, read_manifest
from hostprep.runtime.background.worker import Worker
from hostprep.runtime.background.writes import Writes
from hostprep.runtime.checkpoints import hidden_saves
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints, Owner
from hostprep.runtime.ranks import StoreRanks
from hostprep.runtime.reporter import this_rank


class Finalizer:
    """Every rank makes the same calls, and their threads then meet in the same order."""

    def __init__(
        self, checkpoints: Checkpoints, ranks: StoreRanks, copies: Copies | None, limit: int | None
    ) -> None:
        self.last_size = 0  # of this node's part of the newest checkpoint
        self._sealing = checkpoints.through(ranks.subtopic("sealing"))
        self._copying = checkpoints.through(ranks.subtopic("copying"))
        self._sealer, self._copier = Worker("hostprep-sealer"), Worker("hostprep-copier")
        self._copies = copies
        self._limit = limit
        self._reporter = this_rank()
        self._sealed_step = self._copied_step = self._scripts_step = 0
        self._kept: set[int] | None = None
        self._being_copied: int | None = None
        self._discarded: int | None = None
        self._has_extra = self.shows_extra = False  # saves; and whether the script can see any
        self._hidden_up_to = 0
        self._successor: RefusalError | None = None  # that has shown in the copy
        hidden_saves.keep_hidden(checkpoints.folder)  # they are an earlier stage's
        if copies:
            checkpoints.by_leader(lambda: copies.place.require_apart_from(checkpoints.folder))
            self._warn(checkpoints.by_leader(lambda: copies.place.doubt(checkpoints.folder)))

    def work_for(self, owner: Owner) -> None:
        self._sealing.owner = self._copying.owner = owner

    def take_over(self, step: int) -> None:
        """One that an earlier launch has sealed, and may not have lived to copy."""
        checkpoints = self._sealing
        sealed = checkpoints.by_leader(lambda: read_manifest(checkpoints.path(step)))
        found = (manifest_if_any(checkpoints.path(each)) for each in reversed(steps_in(checkpoints.folder)))
        has_extra = checkpoints.by_leader(lambda: any(each and each.is_extra for each in found))
        self._has_extra = self.shows_extra = any(checkpoints.ranks.gather(has_extra))
        self._note_sealed(step, sealed.size if sealed.world_size == self._sealing.ranks.size else 0)

    def await_writes(self, writes: Writes, step: int, give_up: Callable[[str], None]) -> None:
        """What is submitted after this finds the files of all ranks whole.

        `give_up` hears of an optional write that has failed on some rank. That save is then discarded.
        """
        written = writes.done()

        def work() -> None:
            written.wait()
            own = [
                error and f"{type(error).__name__}: {error}"
                for error in (writes.error, writes.optional_error)
            ]
            problems, writes.optional_error = self._sealing.ranks.gather(own), None
            for rank, (problem, _) in enumerate(problems):
                if problem:
                    raise writes.error or RuntimeError(f"rank {rank} could not write its files ({problem})")
            if problem := next(filter(None, (optional for _, optional in problems)), None):
                self._discarded = step
                give_up(problem)

        self._sealer.submit(work)

    def before_seal(self, step: int, task: Callable[[], None]) -> None:
        self._sealer.submit(lambda: None if step == self._discarded else task())

    def seal(self, step: int, progress: dict[str, Any], **facts: Any) -> None:
        heartbeat = self._reporter.heartbeat
        loss, seconds = heartbeat.loss, heartbeat.step_seconds
        self._has_extra |= progress[IS_EXTRA]
        self.shows_extra |= progress[IS_EXTRA]

        def work() -> None:
            if step == self._discarded:  # only now, since the main thread may have been adding files
                self._sealing.discard(step)
                return
            sealed = self._sealing.seal(step, loss=loss, progress=progress, **facts)
            heartbeat.sealed_seconds = seconds
            self._scripts_step = self._scripts_step if sealed.is_extra else step
            self._note_sealed(step, sealed.size)

        self._sealer.submit(work)

    def hand_to_script(self, step: int) -> None:
        """It has asked for a save at the very step of an extra one."""

        def as_asked_for(sealed: Manifest) -> Manifest:
            return replace(sealed, progress={**(sealed.progress or {}), IS_EXTRA: False})

        self._scripts_step = step
        self._sealer.submit(lambda: self._sealing.amend(step, as_asked_for))

    def prune(self, keep: set[int]) -> None:
        """It queues behind the seal, so nothing goes unless that has succeeded on every node."""
        self._kept = keep
        if self._limit or self._has_extra:
            self._sealer.submit(lambda: self._sealing.prune(self._limit, keep, self._being_copied))

    def drop_extra_saves(self, keep: set[int]) -> None:
        """To make room for one of the script's."""
        if self._has_extra:
            self._sealer.submit(lambda: self._sealing.prune(None, keep, self._being_copied, extra=0))
            self.sealed().wait()

    def hide_extra_saves(self) -> None:
        """Before a save of the script's, whose code may prune or average the newest few."""
        if not self.shows_extra:
            return
        self.sealed().wait()
        self.shows_extra, self._hidden_up_to, sealing = False, self._sealed_step, self._sealing
        self._sealer.submit(lambda: sealing.ranks.gather("hiding"))  # by when all ranks' copiers know
        self._sealer.submit(
            lambda: sealing.by_leader(lambda: hidden_saves.hide(sealing.folder, sealing.owner.stage))
        )
        self.sealed().wait()
        self.raise_failure()

    def leave_only_scripts_saves(self, keep: set[int]) -> None:
        """At the end of training. An extra save that is the newest of all is only hidden, for a relaunch."""
        if not self._has_extra:
            return
        self.drop_extra_saves(keep)
        self.hide_extra_saves()
        checkpoints = self._sealing
        if steps := checkpoints.by_leader(lambda: steps_in(checkpoints.folder)):
            hidden_saves.keep_hidden(checkpoints.folder)  # from the job's next command too
            self._reporter.heartbeat.checkpoint = str(checkpoints.path(steps[-1]))

    def finish_pruning(self) -> None:
        """The last pruning may have spared a checkpoint that was being copied."""
        if self._copies and self._kept is not None:
            self.prune(self._kept)
            self.sealed().wait()

    def raise_failure(self) -> None:
        if error := self._sealer.error or self._successor:
            raise error

    def sealed(self) -> threading.Event:
        return self._sealer.done()

    def copied(self) -> threading.Event:
        return self._copier.done()

    def _warn(self, doubt: str | None) -> None:
        """Unless the supervisor has: only now is it certain where the script saves."""
        reporter = self._reporter
        if doubt and not (
            reporter.heartbeat.copy_warning or reporter.channel.runtime_config().state.copy_warning
        ):
            reporter.heartbeat.copy_warning = doubt
            reporter.say(f"WARNING: checkpoints.copy_to may be no backup: {doubt}")

    def _note_sealed(self, step: int, size: int) -> None:
        self._sealed_step, self.last_size = step, size
        self._reporter.heartbeat.checkpoint = str(self._sealing.path(step))
        self._reporter.send()
        if self._copies:
            self._copier.submit(self._copy_newest)

    def _copy_newest(self) -> None:
        """A slow copy passes over the checkpoints that were sealed meanwhile, on all nodes alike."""
        copies, checkpoints, heartbeat = self._copies, self._copying, self._reporter.heartbeat
        assert copies is not None
        newest, scripts = map(min, zip(*checkpoints.ranks.gather((self._sealed_step, self._scripts_step))))
        # An extra save has a task of its own, and must not keep the script's out of the copy.
        step = scripts if self._copied_step < scripts < newest else newest
        if step == self._copied_step:
            return
        self._being_copied = step

        def upload() -> None:
            copies.place.require_apart_from(checkpoints.folder)  # its volume may have been unmounted since
            copies.upload(step)

        def prune() -> None:
            if (self._limit or self._has_extra) and read_manifest(checkpoints.path(step)).is_finite:
                copies.prune(self._limit, step, self._has_extra)

        try:
            checkpoints.by_leader(upload)
            self._copied_step = heartbeat.copied_step = step
            heartbeat.copy_problem = ""
            checkpoints.by_leader(prune)
        except (OSError, RefusalError, ValueError) as error:
            if isinstance(error, RefusalError) and error.cause == "taken":
                self._successor = error
            elif step != scripts and step <= self._hidden_up_to:
                # It has been moved from under the upload, and the script's save is copied next.
                with contextlib.suppress(OSError, RefusalError, ValueError):
                    if checkpoints.is_leader:
                        copies.drop_unfinished(step)
            else:
                heartbeat.copy_problem = f"copying checkpoint-{step} to {copies.where} failed: {error}"
                self._reporter.say(f"WARNING: {heartbeat.copy_problem}")
        self._being_copied = None
        self._reporter.send()
