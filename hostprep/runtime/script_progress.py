"""The heartbeats of a script that no session drives."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import step_of
from hostprep.protocol.manifest import manifest_if_any
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints.save_interval import Speedometer
from hostprep.runtime.rank_watch import rank_watch
from hostprep.runtime.reporter import this_rank

# Python opens these, so a read of them cannot go unseen.
_READ_BY_PYTHON = (".pt", ".pth", ".ckpt", ".pkl", ".tar", ".bin", ".metadata")
# A script may take a few to warm up, or to give the optimizer a state that it can load into.
_STEPS_BEFORE_LOADING = 20


class ScriptProgress:
    def __init__(self, config: RuntimeConfig, step: int) -> None:
        self.step = self._first_step = step
        self.has_stepped = False
        self._config = config
        self._reporter = this_rank()
        self._speed = Speedometer()
        self._reporting_pid: int | None = None

    @property
    def is_reporting(self) -> bool:
        return self._reporting_pid == os.getpid() and not self._reporter.has_session

    def count(self, stored_step: Callable[[], int | None]) -> None:
        """`stored_step` is the optimizer's own count, which shows where a script has resumed by itself."""
        self.step += 1
        rank_watch().note_step()
        if not self.has_stepped:
            self.has_stepped = True
            self._begin(stored_step)
        if self.step == self._first_step + _STEPS_BEFORE_LOADING:
            self.require_reading()
        if self.is_reporting:
            heartbeat = self._reporter.heartbeat
            heartbeat.step, heartbeat.seconds_per_step = self.step, self._speed.step_ended()
            self._reporter.mark_alive("step")

    def require_reading(self) -> None:
        """A script that has begun again would save early steps in the place of later ones."""
        config, reporter, handed = self._config, self._reporter, self._config.state.checkpoint
        is_in_doubt = (
            self.is_reporting
            and config.job.resume_checkpoints
            and os.environ.get("RANK", str(config.job.rank)) == "0"
        )
        if not (is_in_doubt and handed) or reporter.channel.has_been_read():
            return
        sealed = manifest_if_any(Path(handed))
        what = f"the script began to train without reading its checkpoint of step {step_of(Path(handed))}"
        is_certain = sealed and any(name.endswith(_READ_BY_PYTHON) for name in sealed.files)
        if is_certain and not config.start.accept_changes:
            advice = "Correct `resume.args`. If it does resume, restart the job with --accept-changes."
            reporter.refuse(RefusalError(f"{what}. {advice}", "cannot-resume"))
        reporter.warn_once(f"{what}, as far as hostprep can see")

    def refuse_link(self, target: Path) -> None:
        """A save is watched from its first write, when no link leads to it yet."""
        job = self._config.job
        series, workdir = target.with_name(re.sub(r"\d+", "*", target.name)), Path(job.workdir).resolve()
        shown = series.relative_to(workdir) if series.is_relative_to(workdir) else series
        problem = f"`resume.checkpoints` names {job.resume_checkpoints}, a link that the script moves"
        advice = f'Name what it leads to, as in `checkpoints: "{shown}"`, and the job goes on from there.'
        self._reporter.refuse(RefusalError(f"{problem}. {advice}", "cannot-resume"))

    def see_life(self) -> None:
        if self.is_reporting:
            self._reporter.mark_alive()

    def see_saving(self, is_saving: bool) -> None:
        if self.is_reporting:
            heartbeat = self._reporter.heartbeat
            heartbeat.saved_step = self.step
            if self._config.job.resumes_itself and not is_saving:  # on the job file's word
                heartbeat.sealed_seconds = heartbeat.step_seconds
            self._reporter.mark_alive("save" if is_saving else "step")

    def see_saved(self) -> None:
        if self.is_reporting:
            self._reporter.heartbeat.sealed_seconds = self._reporter.heartbeat.step_seconds
            self._reporter.send()

    def end(self) -> None:
        if self.is_reporting:
            self._reporter.heartbeat.activity = None
            self._reporter.send()

    def _begin(self, stored_step: Callable[[], int | None]) -> None:
        job, reporter = self._config.job, self._reporter
        # An optimizer before or after a Trainer's training is not where the run stands.
        has_stages = self._config.state.stages or reporter.has_session or reporter.channel.stages()
        if (has_stages and not job.resume_checkpoints) or not reporter.is_first_on_node:
            return
        if not reporter.channel.claim_heartbeat():  # ranks that a script spawns all take themselves for first
            return
        self._reporting_pid, reporter.heartbeat.stage = os.getpid(), "looping"
        if not job.resume_checkpoints:
            self.step = stored_step() or self.step
