"""One stretch of training on one rank, whatever drives the loop: where it resumes, saves, stops or gives up.

Every rank makes the same calls in the same order.
"""

import atexit
import contextlib
import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.resource_locks import ResourceLocks, TakenError, folder_key
from hostprep.runtime import resharding, weights
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.disk_space import DiskSpace
from hostprep.runtime.checkpoints.finalizer import Finalizer
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.save_interval import SaveTimer, Speedometer
from hostprep.runtime.checkpoints.structure import shard_holders
from hostprep.runtime.identity import Framework
from hostprep.runtime.launch_check import weight_bytes
from hostprep.runtime.ranks import StoreRanks, sum_over_ranks
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run_record import Launch
from hostprep.runtime.run_stage import RunStage
from hostprep.runtime.stopping import StopSignal

_GLOO_SETTLES_SECONDS = 1
_SEAL_AFTER_ERROR_SECONDS = 600

_claims: dict[Path, ResourceLocks] = {}  # for as long as the process lives


class Session:
    def __init__(self, folder: Path, device: Any, limit: int | None, models: Callable[[], list[Any]]) -> None:
        """`limit` is the script's own for the number of checkpoints."""
        self.reporter = reporter = this_rank()
        self.config = config = reporter.channel.runtime_config()
        reporter.channel.sign_out_the_dead()
        self.saved_step: int | None = None
        self.is_stopping = False
        self._models = models
        self._device = device
        self._stop = StopSignal(reporter.channel)
        self._ranks = ranks = StoreRanks.with_new_topic(device)
        if device.type == "cpu" and ranks.size > 1 and not _claims:
            # gloo's threads need the GIL to let go of the last collective's tensors, and abort the process
            # if Python has begun to shut down by then.
            atexit.register(time.sleep, _GLOO_SETTLES_SECONDS)
        folder = folder.resolve()
        self._claim(folder)
        self.checkpoints = Checkpoints(folder, ranks)
        self._copies = Copies(config, self.checkpoints) if config.job.copy_to else None
        self._keeper = Finalizer(self.checkpoints, ranks, self._copies, config.job.keep or limit, reporter)
        self.stage = RunStage(self.checkpoints, self._copies, reporter)
        self._room = DiskSpace(self.checkpoints, weight_bytes(models()), reporter)
        self._timer = SaveTimer(config.job.save_every, int(os.environ.get("HOSTPREP_NODES", "1")))
        self._speed = Speedometer()
        self._loading = contextlib.ExitStack()
        self._loss_is_finite: list[Any] = []  # for each of this step's batches
        self._step_is_finite = True
        self._steps_without_loss = 0
        self._to_keep: set[int] | None = None  # while a pruning is owed
        self._save_began = 0.0

    def __enter__(self) -> "Session":
        report = self.reporter.report
        report.stage = "training"
        # Those of an earlier stage.
        report.step = report.checkpoint = report.sound_step = report.loss = report.copied_step = None
        self.reporter.sign_in("inside")
        self._stop.catch()
        self.reporter.beat("start")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RefusalError):
            self.reporter.refuse(error)
        has_failed = True
        try:
            if error is None:
                self._step_is_finite = self._step_is_finite and self._weights_are_finite()
                self._prune_if_finite()
                self._settle()
                self._require_finite_end()
                self.stage.end(weights.digests(self._weights()))
                has_failed = False
            else:
                self._keeper.sealed().wait(_SEAL_AFTER_ERROR_SECONDS)
        finally:
            self._stop.release()
            self.reporter.sign_in("raised" if has_failed else "outside")
            self.reporter.beat("start")
            self.reporter.report.stage, self.reporter.report.activity = "trained", None
            self.reporter.send()

    def resume(
        self,
        describe: Callable[[Collection[str]], Launch],
        framework: Framework,
        saves: bool,
        best_of: Callable[[Path], int | None] | None = None,
    ) -> Path | None:
        """The folder to load, if any. `best_of` reads from it the step of the best checkpoint so far."""
        say = self.reporter.say
        if not (self.checkpoints.is_shared or self._copies):
            say(
                "WARNING: one lost node loses the run, since the nodes share no folder. "
                "Set checkpoints.copy_to, or use shared storage."
            )
        steps = self.stage.open(describe, framework, saves or bool(self.config.job.save_every), best_of)
        self._keeper.work_for(self.checkpoints.owner)
        self.reporter.report.stage_key = self.stage.key
        if steps is None or (sealed := self.stage.resumed) is None:
            return None
        step, path = sealed.step, self.checkpoints.path(sealed.step)
        # The launch that saved it may have ended before it could prune.
        self.saved_step, self._to_keep, self._step_is_finite = step, set(steps), sealed.is_finite
        self._steps_without_loss = int(not (sealed.progress or {}).get("has_loss", sealed.is_finite))
        say(f"resuming from {path}")
        if sealed.world_size == self._ranks.size:
            return path
        say(f"{sealed.world_size} rank(s) saved it, and {self._ranks.size} go on")
        if not shard_holders(sealed.files):
            return path
        say("converting it to DeepSpeed's universal format")
        return self._loading.enter_context(resharding.universal(self.checkpoints, step))

    def begin(self, step: int, max_steps: int, has_ended: bool) -> None:
        self.stage.begin(has_steps_left=not has_ended)
        if self.saved_step is not None:
            self._keeper.take_over(self.saved_step)
        self.reporter.report.step, self.reporter.report.max_steps = step, max_steps
        self.reporter.send()

    def see_batch(self, loss: Any) -> None:
        self._loss_is_finite.append(loss.detach().isfinite().all().to(self._device))
        self.reporter.beat()

    def see_loss(self, loss: float) -> None:
        report = self.reporter.report
        report.loss = loss if math.isfinite(loss) and self._step_is_finite else None
        report.loss_step = report.step
        self.reporter.beat()

    def end_step(self, step: int, max_steps: int) -> bool:
        """Whether to save now, for a stop or because it is time."""
        self._keeper.raise_failure()
        self.stage.note_step(is_sealed=self.reporter.report.checkpoint is not None)
        self._loading.close()  # only now, since the random state is loaded with the first batch
        report = self.reporter.report
        report.step, report.max_steps, report.seconds_per_step = step, max_steps, self._speed.step_ended()
        # Before the first step's end it compiles and skips data; after the last it may load the best model.
        self.reporter.beat("step" if step < max_steps else "start")
        flags = self._loss_is_finite
        votes = [self._stop.is_pending(), self._timer.is_due(), sum(flags), len(flags)]
        stop, is_due, finite, batches = sum_over_ranks(votes, self._device)
        flags.clear()
        self.is_stopping, self._step_is_finite = bool(stop), finite == batches
        self._steps_without_loss = self._steps_without_loss + 1 if batches and not finite else 0
        if (most := self.config.job.diverged_after) and self._steps_without_loss >= most:
            raise self._divergence(f"the loss has not been finite in steps {step - most + 1} to {step}")
        # Only a step with a finite loss shows that the weights of the save before it were sound.
        self._prune_if_finite()
        return bool(stop or is_due or (self.config.job.save_every and step >= max_steps))

    def must_cut_evaluation_short(self) -> bool:
        """Whether a stop has waited so long that the save might no longer fit into its time."""
        is_urgent = self._stop.is_pending(for_seconds=self.config.job.stop_timeout / 4)
        return bool(sum_over_ranks([is_urgent], self._device)[0])

    def before_save(self, step: int) -> None:
        self.reporter.beat("save")
        began = time.monotonic()
        self._keeper.sealed().wait()
        self._keeper.raise_failure()
        self.reporter.beat()
        waited = time.monotonic() - began
        self._room.wait_for(self._keeper.last_size, self._stop.is_pending)
        self._save_began = time.monotonic() - waited
        self.checkpoints.begin_save(step)

    def after_save(self, step: int, best_step: int | None, progress: dict[str, Any]) -> None:
        # Before the seal, whose sync would hold up the report's write on the same disk.
        self.reporter.beat("step" if step < (self.reporter.report.max_steps or 0) else "start")
        if step != self.saved_step:
            self.saved_step, self._to_keep = step, {step, best_step or step}
            record = self.stage.record
            digests = weights.digests(self._weights(), {*record.loaded, *record.inherited})
            progress = progress | {
                "weights": digests,
                "is_for_stop": self.is_stopping,
                "has_loss": not self._steps_without_loss,
            }
            self._step_is_finite = self._step_is_finite and self._weights_are_finite()
            self._keeper.seal(step, is_finite=self._step_is_finite, record=record.stored(), progress=progress)
            self._timer.saved(self._save_began)
        # A request that came during the save need not wait for another step.
        if self.is_stopping or sum_over_ranks([self._stop.is_pending()], self._device)[0]:
            self._settle()
            self.reporter.end("stopped")

    def _claim(self, folder: Path) -> None:
        holder = None
        is_new = folder not in _claims
        claims = _claims.setdefault(folder, ResourceLocks(self.config.job.name))
        if self.reporter.is_first_on_node and is_new:
            try:
                claims.take(folder_key(f"checkpoints of rank {self._ranks.rank}", folder))
            except TakenError as taken:
                holder = taken.holder
        for holder_there in filter(None, self._ranks.gather(holder)):
            raise RefusalError(f"{holder_there} saves to {folder}. Give this job another.", "taken")

    def _weights(self) -> dict[str, Any]:
        return weights.named_weights(self._models())

    def _weights_are_finite(self) -> bool:
        return not sum_over_ranks([weights.count_not_finite(self._weights(), self._device)], self._device)[0]

    def _require_finite_end(self) -> None:
        """One batch of several may overflow in fp16, or have no labels, and do no harm."""
        if not self._weights_are_finite() or self._steps_without_loss:
            step = self.reporter.report.step
            self.reporter.refuse(
                self._divergence(f"training ended at step {step} with a loss that is not finite")
            )

    def _prune_if_finite(self) -> None:
        if self._to_keep is not None and self._step_is_finite:
            self._keeper.prune(self._to_keep)
            self._to_keep, self.reporter.report.sound_step = None, self.saved_step

    def _divergence(self, what: str) -> RefusalError:
        self._keeper.sealed().wait()
        sound = self.reporter.report.sound_step
        if sound is None and self.config.last_stage == self.stage.key:
            sound = self.config.state.sound_step
        flag = (
            "--accept-changes"
            if sound is None and self.stage.has_predecessors
            else f"--from-step {sound or 0}"
        )
        return RefusalError(
            f"{what}. Lower the learning rate or use bf16 for fp16; then restart the job with {flag}.",
            "diverged",
        )

    def _settle(self) -> None:
        """Wait for what is still being done in the background."""
        self._loading.close()
        self.reporter.beat("save")
        self._keeper.sealed().wait()
        self._keeper.raise_failure()
        if self.saved_step is not None and not (
            self.stage.resumed and self.stage.resumed.step == self.saved_step
        ):
            self.stage.note_step(is_sealed=True)
        if not self._wait_for_copy():
            self.reporter.report.copy_problem = "there was no time left to copy the last checkpoint"
            self.reporter.say(f"WARNING: {self.reporter.report.copy_problem}")
        if self._to_keep is None:
            self._keeper.finish_pruning()
        self._ranks.gather("settled")
        # The store may end with the first rank, so that must not leave first.
        sum_over_ranks([0], self._device)

    def _wait_for_copy(self) -> bool:
        copied, deadline = (
            self._keeper.copied(),
            time.monotonic() + (self.config.job.deadlines.get("save") or math.inf),
        )
        while not copied.wait(0.5):
            self.reporter.beat()
            is_late = time.monotonic() > deadline or self._stop.is_pending(0.9 * self.config.job.stop_timeout)
            if is_late:
                return False
        return True
