"""Around each launch of the job's command: whether it may be launched, and that it destroys nothing."""

import math
import os
from collections import Counter
from pathlib import Path

from hostprep.node.supervisor import policy, saves, workspace
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.folder_claim import FolderClaim
from hostprep.node.supervisor.links import CheckpointLinks
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.package_list import PackageList
from hostprep.node.supervisor.results import RunResults
from hostprep.node.supervisor.saves import Period
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol import paths
from hostprep.protocol.channel import Channel
from hostprep.protocol.checkpoint_folder import SET_ASIDE, STAGES, is_unfinished, steps_in
from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.job_state import ACTIVE, RESUME_TEXTS, JobState
from hostprep.protocol.resume_pattern import ResumePattern, is_store
from hostprep.wording import some_of

_LONGEST_CLOCK_TICK = 0.02
# By then a script has emptied its folder, if it does that.
_STARTING_SECONDS = 600
_CLAIM_SECONDS = 5
_NEW_RUN = "Restart the job with --from-step 0 for a new run, which sets the old one's files aside."


class Safeguards:
    def __init__(self, spec: JobSpec, store: StateStore) -> None:
        self._spec = spec
        self._store = store
        self._channel = Channel(Path(spec.state_dir))
        self._links = CheckpointLinks(spec, store.state.folders)
        self._starting_until = math.inf
        self._packages = PackageList(spec)
        self._claim = FolderClaim(spec)
        self._looking, self._next_look = Background(), 0.0
        self._loss: Failure | None = None
        self._announced = ""
        self._began_at: tuple[int | None, str | None] | None = (
            None  # until a script's own loop has got further
        )
        self._last_step = self._state.step  # of the launch before
        self._has_run_to_its_end = False  # although the job is refused
        self._unscanned_until: float | None = None

    @property
    def _state(self) -> JobState:
        return self._store.state

    def recover(self) -> None:
        """Whatever a supervisor that was killed left undone. Call it before the start rules."""
        self.recover_state()
        self.recover_folders()

    def recover_state(self) -> None:
        """The part that needs no volume."""
        state = self._state
        if state.boot_id and not state.is_scanned:
            self._store.absorb_stages(self._channel.stages())
            if state.phase in ACTIVE and (heartbeat := self._channel.receive()):
                self._store.absorb(heartbeat)
            self._unscanned_until = math.inf if state.phase in ACTIVE else state.updated + 1

    def put_off_recovery(self) -> None:
        """After the start rules, where a volume is away. A later supervisor must still find it undone."""
        self._state.is_scanned = self._unscanned_until is None
        self._store.save()
        self._channel.forget_heartbeat()

    def recover_folders(self, was_away: bool = False) -> None:
        state, output = self._state, Path(self._spec.output_dir)
        if self._claim.loss(state.start_token):
            return  # other nodes are at work there
        self.note_losses(was_away)
        # Any folder but the default one may hold the user's own files.
        if state.began is None and output.name == self._spec.name and any(saves.files_in(output)):
            state.began = 0  # an earlier run's, which this state knows nothing of
        if self._unscanned_until is None:
            self._links.restore_all()
        else:
            self.after_launch(self._unscanned_until)
            self._store.save()
        self._channel.clear()

    def note_losses(self, was_away: bool) -> None:
        """A volume that has come back empty must not pass for a fresh start."""
        state, is_emptied = self._state, workspace.is_emptied(self._spec)
        if is_emptied:
            say(f"WARNING: {self._spec.workdir} is empty, so what the job had written on that disk is gone")
        known = [*map(Path, state.saved), *(path for _, path in self._channel.saves())]
        weights = list(dict.fromkeys(str(path) for path in known if saves.is_weights(path)))
        is_same_run = state.output_dir == self._spec.output_dir
        if (is_emptied or was_away) and is_same_run and weights and _are_gone(weights):
            state.lost = weights[: saves.MOST_REMEMBERED]

    def obstacle(self) -> Failure | None:
        state = self._state
        if loss := self._claim.loss(state.start_token):
            return loss
        if state.from_step == 0:
            return None
        if state.checkpoint and is_store(Path(state.checkpoint).parent) and not self._spec.resume_checkpoints:
            return self._without_resume_option()
        if state.has_finished and not state.checkpoint and not self._spec.resume_checkpoints:
            is_asked = self._spec.resumes_itself and Start.of(state.start_token).accept_changes
            if (results := list(filter(os.path.exists, state.saved))) and not is_asked:
                more = " With --accept-changes the command goes on by itself."
                reason = f"the run has finished, and another launch would overwrite {some_of(results)}"
                return Failure(
                    "has-finished", reason, _NEW_RUN + more if self._spec.resumes_itself else _NEW_RUN
                )
        elif failure := policy.cannot_resume(self._spec, state):
            return failure
        return self._lost_checkpoints() or self._lost_saves()

    def prepare(self) -> None:
        """Once the output folder is there."""
        self._claim.make(self._state.start_token)
        if self._state.from_step == 0:
            self._results().set_aside()
            self._channel.forget_own_saves()
            self._store.begin_new_run()
        self._state.resume = self._how_it_resumes(has_run=False)
        self._announce()

    def before_launch(self) -> bool:
        """Whether there are links to put back."""
        state = self._state
        if state.has_finished and self._spec.rank == 0:
            self._results().copy()
        self._packages.hold_back()
        self._links = CheckpointLinks(self._spec, state.folders)
        self._starting_until = self._store.clock.monotonic() + _STARTING_SECONDS
        return self._links.make()

    def note_launch(self) -> None:
        """The channel has just been opened, and its time is the launch's."""
        state = self._state
        state.began = self._channel.opened_at() if state.began is None else state.began
        state.is_scanned, state.lost, self._unscanned_until = False, [], math.inf
        self._began_at = (state.step, state.checkpoint) if self._spec.resume_checkpoints else None
        self._store.save()
        self._store.clock.sleep(_LONGEST_CLOCK_TICK)  # so that whatever the job writes is newer

    def loss_of_folder(self) -> Failure | None:
        """During a launch. It never waits, since the folder's server may be down."""
        now = self._store.clock.monotonic()
        if self._spec.deployment and now >= self._next_look:
            self._next_look = now + _CLAIM_SECONDS
            self._looking.start(lambda: setattr(self, "_loss", self._claim.loss_to_successor()))
        return self._loss

    def serve(self) -> None:
        self._announce()
        if self._state.seconds_per_step or self._store.clock.monotonic() > self._starting_until:
            self._packages.write()
        if self._began_at not in (None, (self._state.step, self._state.checkpoint)):
            self._began_at = None
            self._links.restore_all()
        requests = self._channel.link_requests()
        if self._starting_until < math.inf and (
            requests or self._store.clock.monotonic() > self._starting_until
        ):
            self._starting_until = math.inf
            self._links.restore_all(only=SET_ASIDE)
        for request in requests:
            action = self._links.link if request.suffix == ".link" else self._links.restore
            action(request.readlink())
            request.unlink()

    def after_launch(self, ended: float = math.inf, is_complete: bool = False) -> None:
        spec, state, channel = self._spec, self._state, self._channel
        stages, self._unscanned_until = channel.stages(), None
        if self._loss:
            return
        self._links.restore_all()
        self._packages.write()
        # `job remove` keeps nothing but the state.
        period = Period(channel.opened_at() or state.updated - state.wall_seconds, ended)
        state.began = period.since if state.began is None else state.began
        state.ended, state.is_scanned = min(ended, self._store.clock.wall() + _LONGEST_CLOCK_TICK), True
        noted = list(dict.fromkeys(path for _, path in channel.saves()))
        saves.tidy_after(channel.saves())
        found = saves.saved_files(spec, period, noted)
        has_trained_on = any(stage.has_trained for stage in stages) or not state.checkpoint
        if spec.resume_checkpoints:
            has_trained_on |= (state.step or 0) > (self._last_step or 0)
            found = [path for path in found if not ResumePattern(spec).match_of(path.resolve())]
        if spec.rank == 0:
            self._results().settle(has_trained_on)
        state.has_finished = state.has_finished and (state.phase == "finished" or not has_trained_on)
        state.has_finished |= self._has_run_to_its_end

        # One that ends early with nothing saved, as at a missing import, may yet have a Trainer.
        state.resume = self._how_it_resumes(has_run=bool(is_complete or stages or found))
        if stages or state.checkpoint:
            found = [path for path in found if not any(map(saves.is_checkpoint, path.parts))]
        if state.resume == "hostprep" and spec.code_archive is None:
            # The working folder is the user's own, and other programs write there too.
            found = [path for path in found if path in noted or path.is_relative_to(spec.output_dir)]
        earlier = filter(os.path.exists, state.saved)
        state.saved = list(dict.fromkeys([*map(str, found), *earlier]))[: saves.MOST_REMEMBERED]
        if state.resume == "option":  # a pattern that misses the script's checkpoints
            is_missed = not (state.checkpoint or channel.has_own_save())
            found = [path for path in found if is_missed and path in noted and "best" not in path.name]
        elif state.resume in ("hostprep", "self"):
            found = [path for path in self._saved_by_other_loops() if path in found]
        elif channel.ranks():  # it was getting ready for a Trainer, and may have prepared its data
            found = list(filter(saves.is_weights, found))
        state.unprotected = list(map(str, found))[: saves.MOST_REMEMBERED]

    def why_unfinished(self) -> Failure | None:
        """For a command that has exited with status 0."""
        spec, state = self._spec, self._state
        begun = {stage.key for stage in self._channel.stages()}
        if Start.of(state.start_token).accept_changes:  # the script may no longer have that stage
            state.stages = {
                key: each for key, each in state.stages.items() if each["has_ended"] or key in begun
            }
        for key, stage in state.stages.items():
            if not stage["has_ended"] and key in begun:
                reason = f"training in {key} had not reached its end, though the command exited with status 0"
                return Failure("unfinished", reason, "The script went on after an error; see the log.")
            if not stage["has_ended"]:
                reason = f"the command exited with status 0 and did not go on with the training in {key}"
                remedy = "If the script no longer has that stage, restart the job with --accept-changes."
                return Failure("refused", reason, remedy)
        is_asked = spec.save_every or spec.keep
        if is_asked and not (state.stages or state.checkpoint or spec.resume_checkpoints):
            self._has_run_to_its_end = True
            return Failure(
                "refused",
                "`checkpoints:` had no effect, since the command ended without a Trainer, Lightning or Loop",
                "Its files are as it left them. Remove `checkpoints:` from the job file, or add `resume:`.",
            )
        return None

    def _announce(self) -> None:
        if self._state.resume != self._announced:
            self._announced = self._state.resume
            say(f"resume: {RESUME_TEXTS[self._announced]}")

    def _saved_by_other_loops(self) -> list[Path]:
        """A process without a Trainer that saves one file again and again keeps a checkpoint of its own."""
        counts, ranks = Counter(self._channel.saves()), self._channel.ranks()
        return [path for (pid, path), count in counts.items() if count > 1 and pid not in ranks]

    def _how_it_resumes(self, has_run: bool) -> str:
        spec, state, stages = self._spec, self._state, self._channel.stages()
        if spec.resume_checkpoints:
            return "option"
        is_own = state.checkpoint and not is_store(Path(state.checkpoint).parent)
        if is_own or spec.can_resume or any(stage.saves for stage in stages):
            return "hostprep"
        if spec.resumes_itself:
            return "self"
        has_shown_it_cannot = has_run and (stages or not self._channel.ranks())
        if spec.can_resume is False or not spec.runtime or has_shown_it_cannot:
            return "no"
        return state.resume if state.resume in ("hostprep", "no") else "unknown"

    def _results(self) -> RunResults:
        state = self._state
        since = math.inf if state.began is None else state.began
        return RunResults(self._spec, state, Period(since, state.ended or self._store.started))

    def _without_resume_option(self) -> Failure | None:
        if self._spec.resumes_itself:
            self._state.checkpoint = None
            return None
        reason = "the job file no longer has `resume:`, so the script would overwrite its checkpoints"
        return Failure("cannot-resume", reason, f"Put it back. {_NEW_RUN.replace('Restart', 'Or restart')}")

    def _lost_checkpoints(self) -> Failure | None:
        """It must not begin again at step 0 because a volume is not mounted."""
        if self._state.checkpoint is None or self._spec.copy_to:
            return None
        if len(self._spec.hosts) > 1 and not self._state.is_folder_shared:
            return None  # another node may have them, and the choice of a checkpoint fails if none does
        folder = Path(self._state.checkpoint).parent
        has_any = not all(is_unfinished(folder, step) for step in steps_in(folder))
        if has_any or any(folder.glob(f"{STAGES}/*/checkpoint-*")):
            return None
        return Failure(
            "no-checkpoint",
            f"{self._state.checkpoint} was sealed earlier, but {folder} now holds no checkpoint",
            "Mount or restore that folder. To begin again at step 0, restart the job with --from-step 0.",
        )

    def _lost_saves(self) -> Failure | None:
        state = self._state
        if state.checkpoint or not state.lost or not _are_gone(state.lost):
            return None
        return Failure(
            "no-checkpoint",
            f"the job had saved {some_of(state.lost)}, and that volume has come back empty",
            "Restore those files. To begin again at step 0, restart the job with --from-step 0.",
        )


def _are_gone(files: list[str]) -> bool:
    """With all beside them, since a script may rename or replace what it has saved."""
    beside = (found for file in files for found in saves.files_in(Path(file).parent))
    return all(found.name == paths.ENVIRONMENT_LOCK for found in beside)
