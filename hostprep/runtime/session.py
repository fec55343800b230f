"""One stretch of training on one rank, whatever drives the loop: where it resumes, saves, stops or gives up.

Every rank makes the same calls in the same order.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.manifest import list_files
from hostprep.protocol.resource_locks import ResourceLocks, TakenError, folder_key
from hostprep.runtime.checkpoints import lineage
from hostprep.runtime.checkpoints.copies import BEST_STEP, Copies
from hostprep.runtime.checkpoints.finalizer import Finalizer
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.resume import named_ranks
from hostprep.runtime.checkpoints.save_interval import Speedometer
from hostprep.runtime.forward_timer import ForwardTimer
from hostprep.runtime.rank_watch import rank_watch
from hostprep.runtime.ranks import StoreRanks, let_gloo_settle_at_exit, sum_over_ranks
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.run.identity import replaced_hosts
from hostprep.runtime.run.stage import RunStage
from hostprep.runtime.run.weights import Weights, trained_bytes
from hostprep.runtime.saving import Saves
from hostprep.runtime.stopping import StopSignal

_SEAL_AFTER_ERROR_SECONDS = 600

_folder_locks: dict[Path, ResourceLocks] = {}  # for as long as the process lives


class Session:
    def __init__(self, framework: Framework) -> None:
        self.reporter = reporter = this_rank()
        self.config = config = reporter.channel.runtime_config()
        if config.job.resume_checkpoints:
            raise RefusalError("hostprep resumes this script by itself. Remove `resume:` from the job file.")
        reporter.has_session = True
        reporter.channel.sign_out_the_dead()
        self.saved_step: int | None = None
        self.is_stopping = False
        self.lacks_random_state = False  # of some rank, in the checkpoint that is resumed
        self._framework = framework
        self._device = device = framework.device
        self._heartbeat = reporter.heartbeat
        self._stop = StopSignal(reporter.channel)
        self._ranks = ranks = StoreRanks.with_new_topic(device)
        if device.type == "cpu" and ranks.size > 1:
            let_gloo_settle_at_exit()
        folder = framework.folder.resolve()
        self._lock(folder)
        self.checkpoints = Checkpoints(folder, ranks)
        self.checkpoints.on_progress = reporter.mark_alive
        self._copies = Copies(config, self.checkpoints) if config.job.copy_to else None
        self._finalizer = Finalizer(self.checkpoints, ranks, self._copies, config.job.keep or framework.keep)
        self.stage = RunStage(framework, self.checkpoints, self._copies)
        self.saves = Saves(
            config, self.checkpoints, ranks, self._finalizer, trained_bytes(framework.models())
        )
        self._speed = Speedometer()
        self.forward = ForwardTimer(device, ranks.size)
        self._loading = contextlib.ExitStack()
        self._loss_is_finite: list[Any] = []  # for each of this step's batches
        self._step_is_finite = True
        self._steps_without_loss = 0
        self._to_keep: set[int] | None = None  # while a pruning is owed
        self._best_step: int | None = None
        self._before_extra_save: dict[Any, int] = {}  # the weights' checksums

    def __enter__(self) -> Session:
        self._heartbeat.stage = "training"
        # Those of an earlier stage.
        self._heartbeat.step = self._heartbeat.sound_step = self._heartbeat.copied_step = None
        self._heartbeat.checkpoint = self._heartbeat.loss = None
        self.reporter.sign_in("inside")
        self._stop.catch()
        self.reporter.mark_alive("start")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RefusalError):
            self.reporter.refuse(error)
        has_failed = True
        try:
            if error is None:
                self._end_training()
                self.stage.end(Weights(self._framework).digests())
                has_failed = False
            else:
                self.reporter.note_error(error)
                self._finalizer.sealed().wait(_SEAL_AFTER_ERROR_SECONDS)
                self.saves.writes.done().wait(_SEAL_AFTER_ERROR_SECONDS)
        finally:
            self.saves.writes.close()
            self._stop.release()
            self.reporter.sign_in("raised" if has_failed else "outside")
            self.reporter.mark_alive("start")
            self._heartbeat.stage, self._heartbeat.activity = "trained", None
            self.reporter.send()

    def resume(self) -> Path | None:
        """The folder to load, if any."""
        say, folder = self.reporter.say, self.checkpoints.folder
        if not self.checkpoints.is_shared:
            self._framework.save_on_each_node(self.checkpoints)
            say(f"the nodes do not share {folder}, so each saves its checkpoints on its own disk")
        steps = self.stage.open(saves=self._framework.saves or bool(self.config.job.save_every))
        self._finalizer.work_for(self.checkpoints.owner)
        self._heartbeat.stage_key = self.stage.key
        if steps is None or (sealed := self.stage.resumed) is None:
            return None
        step, path = sealed.step, self.checkpoints.path(sealed.step)
        # The launch that saved it may have ended before it could prune.
        self.saved_step, self._to_keep, self._step_is_finite = step, set(steps), sealed.is_finite
        self._best_step = steps[1]
        self.saves.take_over(sealed)
        self._steps_without_loss = int(not (sealed.progress or {}).get("has_loss", sealed.is_finite))
        say(f"resuming from {path}")
        self._look_for_random_states(path)
        if sealed.world_size == self._ranks.size:
            return path
        say(f"{sealed.world_size} rank(s) saved it, and {self._ranks.size} go on")
        if not self._framework.layout.is_sharded(sealed.files):
            return path
        return self._loading.enter_context(self._framework.resharded(self.checkpoints, step))

    def begin(self, step: int, max_steps: int | None, has_ended: bool) -> None:
        self.stage.begin(has_steps_left=not has_ended)
        if self.saved_step is not None:
            self._finalizer.take_over(self.saved_step)
        self.saves.begin_training()
        self._heartbeat.step, self._heartbeat.max_steps = step, max_steps
        self.reporter.send()

    def see_batch(self, loss: Any) -> None:
        self._loss_is_finite.append(loss.detach().isfinite().all().to(self._device))
        self.reporter.mark_alive()

    def see_loss(self, loss: float) -> None:
        self._heartbeat.loss = loss if math.isfinite(loss) and self._step_is_finite else None
        self._heartbeat.loss_step = self._heartbeat.step
        self.reporter.mark_alive()

    def end_step(self, step: int, max_steps: int | None) -> bool:
        """Whether to save now, for a stop or because it is time. A stream's length may be unknown."""
        self._finalizer.raise_failure()
        self.saves.writes.raise_failure()
        self.stage.note_step()
        self._loading.close()  # only now, since the random state is loaded with the first batch
        self._heartbeat.step, self._heartbeat.max_steps = step, max_steps
        self._heartbeat.seconds_per_step = self._speed.step_ended()
        # Before the first step's end it compiles and skips data; after the last it may load the best model.
        self.reporter.mark_alive("start" if self._is_last(step) else "step")
        flags = self._loss_is_finite
        votes = [self._stop.is_pending(), self.saves.is_time(), sum(flags), len(flags)]
        stop, is_time, finite, batches = sum_over_ranks(votes, self._device)
        flags.clear()
        rank_watch().note_step()
        rank_watch().forward_seconds += self.forward.take_seconds()
        self.is_stopping, self._step_is_finite = bool(stop), finite == batches
        self._steps_without_loss = self._steps_without_loss + 1 if batches and not finite else 0
        if (most := self.config.job.diverged_after) and self._steps_without_loss >= most:
            raise self._divergence(f"the loss has not been finite in steps {step - most + 1} to {step}")
        # Only a step with a finite loss shows that the weights of the save before it were sound.
        self._prune_if_finite()
        lacks_last_save = self.saved_step is not None and not self._framework.saves
        return bool(stop) or self.saves.is_due(bool(is_time), self._is_last(step), lacks_last_save)

    def must_cut_evaluation_short(self) -> bool:
        """Whether a stop has waited so long that the save might no longer fit into its time."""
        is_urgent = self._stop.is_pending(for_seconds=self.config.job.stop_timeout / 4)
        return bool(sum_over_ranks([is_urgent], self._device)[0])

    def wait_for_disk_space(self) -> None:
        self.saves.wait_for_disk_space(self._needed_steps, self._stop.is_pending)

    def is_extra_save(self, script_wants_it: bool) -> bool:
        return self.saves.adds_some and not (script_wants_it or self.is_stopping)

    def is_near_end(self, step: int) -> bool:
        """Whether there are no steps to take while a save is written."""
        return self.is_stopping or self._is_last(step)

    def before_save(self, step: int, script_wants_it: bool) -> bool:
        """False if that step has been saved: writing it again would put a good checkpoint at risk."""
        if step == self.saved_step:
            if script_wants_it:
                self.saves.hand_to_script(step)
                self._finalizer.hide_extra_saves()
            return False
        self.reporter.mark_alive("save")
        self.saves.wait_for_last()
        self.reporter.mark_alive()
        self.wait_for_disk_space()
        if not (is_extra := self.is_extra_save(script_wants_it)):
            self._finalizer.hide_extra_saves()
        self.saves.begin(step, is_extra, may_defer=not self.is_near_end(step))
        self._before_extra_save = Weights(self._framework).checksums() if is_extra else {}
        return True

    def when_written(self, step: int, task: Callable[[], None]) -> None:
        """For a look at the checkpoint that is being saved."""
        self.saves.end_writing()
        self._finalizer.before_seal(step, task)

    def after_save(self, step: int, best_step: int | None, progress: dict[str, Any]) -> None:
        if step != self.saved_step:
            if self.saves.is_in_extra_save:
                before, now = self._before_extra_save, Weights(self._framework).checksums()
                self.saves.require_no_trace(all(before.get(key, each) == each for key, each in now.items()))
            self.saved_step, self._best_step, self._to_keep = step, best_step, {step, best_step or step}
            record = self.stage.record
            digests = Weights(self._framework).digests({*record.loaded, *record.inherited})
            progress = progress | {
                "weights": digests,
                lineage.KEY: self.stage.launches,
                **replaced_hosts(self.config.job),
                BEST_STEP: best_step,
                "is_for_stop": self.is_stopping,
                "has_loss": not self._steps_without_loss,
            }
            self._step_is_finite = self._step_is_finite and self._weights_are_finite()
            self.when_written(step, lambda: self._warn_if_split(step))
            facts = {"is_finite": self._step_is_finite, "record": record.stored()}
            self._heartbeat.is_in_extra_save = False
            # Before the seal, whose sync would hold up the heartbeat's write on the same disk.
            self.reporter.mark_alive("start" if self._is_last(step) else "step")
            is_split = self._framework.layout.is_split
            self.saves.seal(step, progress, is_split=is_split, on_sealed=self.stage.note_seal, **facts)
        # A request that came during the save need not wait for another step.
        if self.is_stopping or sum_over_ranks([self._stop.is_pending()], self._device)[0]:
            self._settle()
            self.reporter.end("stopped")

    def before_scripts_end(self) -> None:
        """Its last hook may go through the checkpoints."""
        if self._finalizer.shows_extra:
            self._end_training()
            self.reporter.mark_alive("start")

    def _end_training(self) -> None:
        self._step_is_finite = self._step_is_finite and self._weights_are_finite()
        self._prune_if_finite()
        self._settle()
        self._require_finite_end()
        if self._to_keep is None:
            self._finalizer.leave_only_scripts_saves(self._needed_steps)

    @property
    def _needed_steps(self) -> set[int]:
        return {step for step in (self.saved_step, self._best_step) if step}

    def _look_for_random_states(self, checkpoint: Path) -> None:
        names = self.checkpoints.by_leader(lambda: list_files(checkpoint))
        found = self._ranks.gather(self._framework.layout.has_random_state(names, self._ranks.rank))
        if lacking := [rank for rank, has_it in enumerate(found) if not has_it]:
            self.lacks_random_state = True
            self.reporter.say(
                f"the checkpoint lacks the random state of {named_ranks(lacking)}, so the random numbers "
                "differ from those of an undisturbed run"
            )

    def _warn_if_split(self, step: int) -> None:
        checkpoints = self.checkpoints
        if checkpoints.is_shared or self._copies or not checkpoints.is_leader:
            return
        if self._framework.layout.is_split(list_files(checkpoints.path(step))):
            self.reporter.warn_once(
                "one lost node loses the run, since each has only its own shards of a checkpoint. "
                "Set checkpoints.copy_to, or use shared storage."
            )

    def _is_last(self, step: int) -> bool:
        return self._heartbeat.max_steps is not None and step >= self._heartbeat.max_steps

    def _lock(self, folder: Path) -> None:
        holder = None
        is_new = folder not in _folder_locks
        locks = _folder_locks.setdefault(folder, ResourceLocks(self.config.job.name))
        if self.reporter.is_first_on_node and is_new:
            try:
                locks.take(folder_key(f"checkpoints of rank {self._ranks.rank}", folder))
            except TakenError as taken:
                holder = taken.holder
        for holder_there in filter(None, self._ranks.gather(holder)):
            raise RefusalError(f"{holder_there} saves to {folder}. Give this job another.", "taken")

    def _weights_are_finite(self) -> bool:
        return not sum_over_ranks([Weights(self._framework).count_not_finite()], self._device)[0]

    def _require_finite_end(self) -> None:
        """One batch of several may overflow in fp16, or have no labels, and do no harm."""
        if not self._weights_are_finite() or self._steps_without_loss:
            what = f"training ended at step {self._heartbeat.step} with a loss that is not finite"
            self.reporter.refuse(self._divergence(what))

    def _prune_if_finite(self) -> None:
        if self._to_keep is not None and self._step_is_finite:
            self._finalizer.prune(self._to_keep)
            self._to_keep, self._heartbeat.sound_step = None, self.saved_step

    def _divergence(self, what: str) -> RefusalError:
        self._finalizer.sealed().wait()
        sound = self._heartbeat.sound_step
        if sound is None and self.config.last_stage == self.stage.key:
            sound = self.config.state.sound_step
        has_no_way_back = sound is None and self.stage.has_predecessors
        flag = "--accept-changes" if has_no_way_back else f"--from-step {sound or 0}"
        return RefusalError(
            f"{what}. Lower the learning rate or use bf16 for fp16; then restart the job with {flag}.",
            "diverged",
        )

    def _settle(self) -> None:
        """Wait for what is still being done in the background."""
        self._loading.close()
        self.reporter.mark_alive("save")
        self.saves.wait_for_last()
        self.saves.writes.wait()
        if not self._wait_for_copy():
            self._heartbeat.copy_problem = "there was no time left to copy the last checkpoint"
            self.reporter.say(f"WARNING: {self._heartbeat.copy_problem}")
        if self._to_keep is None:
            self._finalizer.finish_pruning()
        self._ranks.gather("settled")
        # The store may end with the first rank, so that must not leave first.
        sum_over_ranks([0], self._device)

    def _wait_for_copy(self) -> bool:
        copied, job = self._finalizer.copied(), self.config.job
        deadline = time.monotonic() + (job.deadlines.get("save") or math.inf)
        while not copied.wait(0.5):
            self.reporter.mark_alive()
            if time.monotonic() > deadline or self._stop.is_pending(0.9 * job.stop_timeout):
                return False
        return True
