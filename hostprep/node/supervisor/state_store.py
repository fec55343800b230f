"""The job's state as the supervisor keeps it: what a start means, and what counts as progress."""

import errno
import hashlib
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from hostprep.atomic import replace_on_any_disk
from hostprep.errors import HostprepError
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import NO_FAILURE, Failure
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.time_account import TimeAccount
from hostprep.protocol import job_state
from hostprep.protocol.assignment import NodesState
from hostprep.protocol.checkpoint_folder import step_of
from hostprep.protocol.heartbeat import Heartbeat, StageLog
from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.job_state import ACTIVE, TRANSITIONS, JobState, Phase, Restart, StageState
from hostprep.protocol.progress import PROGRESS_FIELDS
from hostprep.protocol.resume_pattern import is_store
from hostprep.protocol.runtime_config import RuntimeConfig

_REFRESH_SECONDS = 2
_MOST_RESTARTS = 20
_MOST_LOSSES = 120
# What a new start of the same run goes on with.
_OF_THE_RUN = (
    *(name for name in PROGRESS_FIELDS if name not in ("copy_problem", "seconds_per_step")),
    *("losses", "folders", "is_folder_shared", "first_nodes_step"),
    *("sound_step", "stale", "run_ids", "stages", "is_new_run", "has_finished", "resume", "saved_step"),
    *("began", "ended", "saved", "unprotected", "lost"),
    *("wall_seconds", "step_seconds", "sealed_seconds", "sealed_at", "results_id"),
    *("repeated_seconds", "saving_seconds", "starting_seconds", "waiting_seconds"),
    *("step_deadline", "guessed_step"),
)
_IDENTITY = ("run_ids", "is_new_run", "from_step")


class StateStore:
    def __init__(self, spec: JobSpec, clock: Clock) -> None:
        self._spec, self.clock = spec, clock
        self._path = Path(spec.state_dir, job_state.FILE_NAME)
        self._saved: JobState | None = None
        self._next_refresh = 0.0
        self._unwritable = self._is_closed = self._has_ended_before = False
        self.outage: Failure | None = None
        self._writing = threading.RLock()
        self._warned: set[str] = set()
        if self._path.exists():
            self.state = JobState.loads(self._path.read_bytes(), str(self._path))
        else:
            self.state = JobState("stopped", start_token="", boot_id="", updated=0)
        self.time = TimeAccount(self.state, clock)
        self._ranks_problem = self.state.copy_problem
        self.started = self.clock.wall()
        _fill_in_stages(self.state)

    def start(self, token: str, boot_id: str) -> bool:
        """Apply the start rules, and return whether this start is meant to run the job."""
        last = self.state
        if token != last.start_token or not last.boot_id:
            self.state = JobState("running", token, boot_id, updated=0, is_scanned=True)
            self.state.told_replacement = last.told_replacement
            if last.output_dir in ("", self._spec.output_dir):
                self.state = replace(self.state, **{name: getattr(last, name) for name in _OF_THE_RUN})
            else:
                old = last.output_dir
                self.state.unprotected = [at for at in last.unprotected if not Path(at).is_relative_to(old)]
            self._request_rewind(Start.of(token).from_step, last)
            self.time.begin(self.state)
        elif last.phase == "finished" or (last.phase in ("stopped", "failed") and last.boot_id != boot_id):
            last.boot_id = boot_id  # the first start in a boot is systemd's own; the next is a person's
            self._has_ended_before = True
            return False
        else:
            if last.phase == "running":
                last.failures_in_a_row += 1
                self.note(Failure.of("supervisor-killed" if last.boot_id == boot_id else "machine-down"))
            if last.phase in ("stopped", "failed"):
                last.failures_in_a_row = last.repairs_in_a_row = 0
                last.last_error = ""
                self.note(NO_FAILURE)
            elif last.phase != "waiting" and not (last.is_queued or self.out_of_retries()):
                self.count_restart()
            last.boot_id = boot_id
            self._move_to("running")
        self.state.output_dir, self.state.assignments = self._spec.output_dir, self._spec.assignments
        return True

    def _request_rewind(self, step: int | None, last: JobState) -> None:
        state = self.state
        if step is not None:
            state.from_step, state.stale = step, []
        elif last.phase not in ("failed", "finished"):
            state.from_step = last.from_step  # it was cut short
        elif last.from_step is not None:
            state.stale = []  # it was refused

    def begin_new_run(self) -> None:
        """Its id comes from the start, so that it is the same on all nodes."""
        state, blank = self.state, JobState("running", "", "", 0)
        for name in _OF_THE_RUN:
            setattr(state, name, getattr(blank, name))
        state.run_ids = [hashlib.sha256(state.start_token.encode()).hexdigest()[:12]]
        state.is_new_run, state.from_step = True, None
        self.save()

    def run_facts(self) -> dict[str, Any]:
        """For the other hosts of a job with spares."""
        spec, state = self._spec, self.state
        # A script's own checkpoint is most often saved by the first node alone.
        needs_first = bool(spec.resume_checkpoints) and not (spec.copy_to or state.is_folder_shared)
        facts = {name: getattr(state, name) for name in (*_IDENTITY, "checkpoint", "copied_step")}
        return facts | {"needs_first": needs_first}

    def keep_only_identity(self) -> None:
        """For a spare. The run goes on without it, and what it knew would mislead it once it has a rank."""
        state = self.state
        blank = JobState(state.phase, state.start_token, state.boot_id, state.updated, is_scanned=True)
        for name in vars(blank).keys() - {
            *_IDENTITY,
            "output_dir",
            "assignments",
            "told_replacement",
            "of_nodes",
            "stopped_nodes",
        }:
            setattr(state, name, getattr(blank, name))

    def learn_identity(self, of_members: list[dict[str, Any]]) -> None:
        """Once any member has gone back to the step that the start asked for, no other may do it again."""
        for told in (each for each in of_members if each.get("from_step", 0) is None):
            known = {name: told[name] for name in (_IDENTITY if told["run_ids"] else ["from_step"])}
            if not known.items() <= self.run_facts().items():
                vars(self.state).update(known)
                self.save()
            if told["run_ids"]:
                return

    def note_nodes(self, of_members: list[dict[str, Any]], heard: list[str]) -> None:
        """For `job replace`, which may reach none of them."""
        last = self.state.of_nodes or NodesState(heard=[], checkpoint=None, copied_step=None)
        now = last | {"heard": heard}
        for told in of_members[:1]:
            now |= {"checkpoint": told.get("checkpoint"), "copied_step": told.get("copied_step")}
        if now != self.state.of_nodes:
            self.state.of_nodes = now
            self.save()

    def out_of_retries(self) -> bool:
        return self.state.failures_in_a_row > self._spec.retries

    def note(self, failure: Failure) -> None:
        state = self.state
        state.cause, state.reason, state.remedy = failure.cause, failure.reason, failure.remedy
        state.last_output = failure.last_output

    def noted(self) -> Failure:
        return Failure(self.state.cause, self.state.reason, self.state.remedy, self.state.last_output)

    def count_restart(self) -> None:
        state = self.state
        restart = Restart(time=self.clock.wall(), step=state.step, cause=state.cause, reason=state.reason)
        state.restarts, state.history = state.restarts + 1, [*state.history, restart][-_MOST_RESTARTS:]

    def enter(self, phase: Phase, why: Failure | None = None) -> None:
        self._move_to(phase)
        if why:
            self.note(why)
        self.save()

    def _move_to(self, phase: Phase) -> None:
        if phase not in TRANSITIONS.get(self.state.phase, ("running",)):  # a later release may know more
            raise AssertionError(f"a job cannot go from {self.state.phase} to {phase}")
        self.state.phase = phase
        self.state.has_finished |= phase == "finished"

    def runtime_config(self, has_links: bool) -> RuntimeConfig:
        """For a new launch, which has none of the steps that no checkpoint holds."""
        self.time.note_launch()
        self.state.seconds_per_step = None
        return RuntimeConfig(self._spec, self.state, has_links)

    def absorb_stages(self, logged: list[StageLog]) -> None:
        state = self.state
        for stage in logged:
            if (known := state.stages.get(stage.key)) is None:
                state.sound_step = state.copied_step = None
            elif known["is_sealed"] and not stage.is_sealed:  # it begins again
                state.checkpoint = state.sound_step = state.copied_step = None
            # Passing through a stage that had ended does not reopen it.
            has_ended = stage.has_ended or bool(known and known["has_ended"] and not stage.has_trained)
            now = StageState(record=stage.record, is_sealed=stage.is_sealed, has_ended=has_ended)
            state.stages, state.run_ids = state.stages | {stage.key: now}, stage.run_ids
            state.folders = list(dict.fromkeys([*state.folders, stage.folder]))
            state.is_folder_shared = stage.is_shared
            state.resume = "hostprep" if stage.saves else state.resume

    def absorb(self, heartbeat: Heartbeat) -> None:
        state = self.state
        if heartbeat.rewound:
            self._absorb_rewinds(heartbeat.rewound)
        if self._is_passing_through(heartbeat.stage_key):
            return
        state.sound_step = heartbeat.sound_step or state.sound_step
        state.saved_step = heartbeat.saved_step or state.saved_step
        if heartbeat.stage == "looping" and state.resume in ("", "unknown") and not state.stages:
            state.resume = "no"
        if heartbeat.step is not None:
            self._chart(heartbeat.step, heartbeat.loss_step or heartbeat.step, heartbeat.loss)
        if heartbeat.checkpoint is not None:
            self._absorb_checkpoint(Path(heartbeat.checkpoint), heartbeat.stage_key)
        self.time.absorb(heartbeat)
        for name, value in heartbeat.progress().items():
            # The supervisor makes some copies itself, and a rank knows nothing of their problems.
            if value is not None and (name != "copy_problem" or value != self._ranks_problem):
                setattr(state, name, value)
        self._ranks_problem = heartbeat.copy_problem
        if self.time.has_launched and bool(heartbeat.waiting) != (state.phase == "waiting"):
            why = Failure("disk-full", heartbeat.waiting) if heartbeat.waiting else NO_FAILURE
            self.enter("waiting" if heartbeat.waiting else "running", why)

    def absorb_own_checkpoint(self, checkpoint: Path) -> None:
        if str(checkpoint) != self.state.checkpoint:
            self._absorb_checkpoint(checkpoint, None)
            self.state.checkpoint = str(checkpoint)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(f"WARNING: {message}")

    def unsaved_steps(self) -> range:
        saved = step_of(Path(self.state.checkpoint or "")) or 0
        return range(saved + 1, (self.state.step or 0) + 1)

    def what_a_stop_kept(self) -> str:
        if self.state.resume in ("no", "self") and not self.state.stages:
            return f"; the script last saved at step {self.state.saved_step}" if self.state.saved_step else ""
        if lost := self.unsaved_steps():
            return f"; steps {lost[0]} to {lost[-1]} were not saved"
        return f"; saved at step {self.state.step}" if self.state.step else ""

    def show_outage(self, why: Failure | None) -> None:
        """From any thread. It stands in front of the phase and the reason for as long as it lasts."""
        self.outage = why
        self.save()

    def as_shown(self) -> JobState:
        state, why = self.state, self.outage
        if why is None or state.phase not in ACTIVE:
            return state
        return replace(state, phase="waiting", cause=why.cause, reason=why.reason, remedy=why.remedy)

    def close(self, phase: Phase, why: Failure) -> None:
        """From any thread. Nothing is stored after it."""
        with self._writing:
            if self.state.phase in ACTIVE:
                self.enter(phase, why)
            self._is_closed = True

    def save(self) -> None:
        with self._writing:
            if not self._is_closed:
                self._write()

    def _write(self) -> None:
        state = self.state
        if not self._has_ended_before:  # or `updated` is shown as the job's end
            self.time.count(is_waiting=self.as_shown().phase != "running")
        self._next_refresh = self.clock.monotonic() + _REFRESH_SECONDS
        try:
            replace_on_any_disk(self._path, self.as_shown().dumps().encode())
        except OSError as error:
            # A full system disk must not end a run whose checkpoints go elsewhere.
            if self._saved is None and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise HostprepError(f"cannot write {self._path}: {error.strerror}") from error
            if not self._unwritable:
                say(f"WARNING: cannot write {self._path}: {error.strerror}")
            self._unwritable = True
        else:
            self._saved, self._unwritable = replace(state), False

    def refresh(self) -> None:
        if self.state != self._saved and self.clock.monotonic() >= self._next_refresh:
            self.save()

    def _is_passing_through(self, key: str | None) -> bool:
        """A stage that had ended is not where the run stands."""
        stages = self.state.stages
        return key in list(stages)[:-1] and stages[str(key)]["has_ended"]

    def _absorb_rewinds(self, rewound: list[str]) -> None:
        state = self.state
        if state.from_step is not None:
            keys = list(state.stages)
            later = keys[keys.index(rewound[0]) :] if rewound[0] in keys else []
            state.stale = list(dict.fromkeys([*state.stale, *later]))
            state.from_step = state.checkpoint = state.copied_step = state.sound_step = state.loss = None
            self._next_refresh = 0
        state.stale = [key for key in state.stale if key not in rewound]

    def _absorb_checkpoint(self, checkpoint: Path, stage_key: str | None) -> None:
        state, key, step = self.state, stage_key or str(checkpoint.parent), step_of(checkpoint) or 0
        if state.checkpoint is None:
            self._next_refresh = 0  # from now on an empty folder is no fresh start
        state.resume = "option" if self._spec.resume_checkpoints else "hostprep"
        # Sealing the same steps again is no progress, or such a job would be restarted for ever.
        if step > state.furthest.get(key, 0):
            state.furthest = {**state.furthest, key: step}
            state.failures_in_a_row = state.repairs_in_a_row = 0

    def _chart(self, step: int, loss_step: int, loss: float | None) -> None:
        """Later steps are those of a launch that was lost."""
        state = self.state
        losses = [point for point in state.losses if point[0] <= step]
        if loss is not None:
            losses = [*(point for point in losses if point[0] < loss_step), (loss_step, loss)]
        if len(losses) > _MOST_LOSSES:  # the one whose neighbours are closest, so that they stay even
            del losses[min(range(1, _MOST_LOSSES), key=lambda at: losses[at + 1][0] - losses[at - 1][0])]
        state.losses = losses


def _fill_in_stages(state: JobState) -> None:
    """A state that was stored without them has one stage in each folder."""
    state.has_finished = state.has_finished or state.phase == "finished"
    if state.stages:
        return
    sealed = str(Path(state.checkpoint or "").parent)
    for folder in (folder for folder in state.folders if not is_store(Path(folder))):
        has_ended = state.has_finished or folder != state.folders[-1] or state.step == state.max_steps
        state.stages[folder] = StageState(record=None, is_sealed=folder == sealed, has_ended=has_ended)
