"""Whose checkpoints a folder and its copy hold, and whether this launch may go on from them.

Every rank makes the same calls with the same values, and so comes to the same verdict.
"""

from __future__ import annotations

import os
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import SET_ASIDE, move_aside, stage_key
from hostprep.protocol.heartbeat import StageLog
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.manifest import Manifest
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints import lineage
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints, Owner
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run import stage_folders
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.run.record import GLOBAL_BATCH, LENGTH, NEW_RUN, SCRIPT_SEED, RunRecord, StageSetup
from hostprep.runtime.run.stage_folders import FoundCheckpoint

# In a manifest's `progress`: hosts that were taken off the job, each with a deployment without it.
REPLACED = "replaced"


def replaced_hosts(job: JobSpec) -> dict[str, dict[str, str]]:
    gone = {each["old"]: job.deployment for each in job.replacements if each["old"] not in job.pool}
    return {REPLACED: gone} if gone else {}


class Identity:
    def __init__(
        self,
        checkpoints: Checkpoints,
        copies: Copies | None,
        config: RuntimeConfig,
        earlier: list[StageLog],
        hosts: list[str],
        jobs: list[JobSpec],
    ) -> None:
        """`earlier` are the stages that this launch has begun so far. `hosts` and `jobs` are by rank."""
        self._jobs = jobs
        self._checkpoints = checkpoints
        self._copies = copies
        self._config, self._state = config, config.state
        self._host = hosts[checkpoints.ranks.rank] if hosts else ""
        self._earlier = [stage for stage in earlier if stage.folder == str(checkpoints.folder)]
        self._found: list[FoundCheckpoint] = []
        self.run_ids = list(earlier[-1].run_ids if earlier else self._state.run_ids)
        self.retried: StageLog | None = None

    def take_folder(self, setup: StageSetup, framework: Framework) -> Owner:
        """Leaves only this run's checkpoints in the folder, and of those only this stage's."""
        checkpoints = self._checkpoints
        self._found = self._look(framework)
        self._require_not_replaced()
        self._set_aside(self._left_on_spares(), "they are an earlier run's, on a node that has stepped in")
        run_id = self._choose_run()
        self._set_aside(self._abandoned(), "the run went on from an earlier step while their node was away")
        number = self._choose_stage(setup)
        checkpoints.by_leader(partial(stage_folders.switch_to, checkpoints.folder, number))
        checkpoints.owner = Owner(number, run_id, self._config.job.name, self._config.start.id)
        return checkpoints.owner

    def saved_digests(self, number: int) -> list[dict[str, str]]:
        return [each.progress["weights"] for each in self._manifests(number) if each and each.progress]

    def newest_with_record(self, number: int) -> Manifest | None:
        with_record = [sealed for sealed in self._manifests(number) if sealed and sealed.record]
        return max(with_record, key=lambda sealed: sealed.step, default=None)

    def launches(self, number: int) -> list[lineage.Launch]:
        return lineage.latest(filter(None, self._manifests(number)))

    def has_only_diverged(self, number: int) -> bool:
        return all(sealed and not sealed.is_finite for sealed in self._manifests(number))

    def is_relaunch(self, sealed: Manifest) -> bool:
        return bool(sealed.start_id) and sealed.start_id == self._config.start.id

    def accepts(self, sealed: Manifest) -> bool:
        """The flag covers what had changed when it was given, and nothing that changes later."""
        return self._config.accepts_changes and not self.is_relaunch(sealed)

    def _manifests(self, number: int) -> list[Manifest | None]:
        return [each.manifest for each in self._found if each.stage == number]

    def _look(self, framework: Framework) -> list[FoundCheckpoint]:
        checkpoints, copies = self._checkpoints, self._copies
        found = checkpoints.by_leader(self._found_here)
        if copies:
            try:
                copies.in_turns(partial(copies.migrate, framework.saved_here))
                for name, part in copies.by_leader(copies.all_parts).items():
                    found.append(FoundCheckpoint(part.train_call, part.step, part, name, is_copy=True))
            except RefusalError:
                # Without the copy it would not know what there is, or what to set aside.
                own = [each for each in found if each.run_id in self.run_ids or not self._config.asks_new_run]
                if not any(checkpoints.ranks.gather(bool(own))):
                    raise
        return checkpoints.from_leaders(found)

    def _found_here(self) -> list[FoundCheckpoint]:
        return [replace(each, host=self._host) for each in stage_folders.found_in(self._checkpoints.folder)]

    def _require_not_replaced(self) -> None:
        """The only node of a job has no peers to miss when it returns."""
        job = self._jobs[0]
        for sealed in (each.manifest for each in self._found if each.manifest and job.deployment):
            left_at = (sealed.progress or {}).get(REPLACED, {}).get(job.own_name, "")
            if sealed.job == job.name and left_at > job.deployment:
                raise RefusalError(
                    f"another host has taken this one's rank, and has saved checkpoint-{sealed.step}. "
                    f"`hostprep job remove {job.name} --limit {job.own_name}` takes the job off this one.",
                    "taken",
                )

    def _left_on_spares(self) -> list[FoundCheckpoint]:
        """Nobody is there to be asked about them."""
        newcomers = {each["new"] for each in self._jobs[0].replacements}
        of_job = (it for it in self._found if it.manifest and it.manifest.job == self._config.job.name)
        if not any(each.run_id in self.run_ids for each in self._found):
            return []
        return [each for each in of_job if each.host in newcomers and each.run_id not in ("", *self.run_ids)]

    def _abandoned(self) -> list[FoundCheckpoint]:
        held: dict[int, dict[str, list[Manifest]]] = {}  # by stage and node
        for each in self._found:
            if each.manifest and not each.is_copy:
                held.setdefault(each.stage, {}).setdefault(each.host, []).append(each.manifest)
        saves = {save_id for nodes in held.values() for save_id in lineage.abandoned(list(nodes.values()))}
        return [each for each in self._found if each.manifest and each.manifest.save_id in saves - {""}]

    def _choose_run(self) -> str:
        found, config = self._found, self._config
        own = next((run_id for run_id in self.run_ids if any(each.run_id == run_id for each in found)), None)
        others = [each for each in found if each.run_id not in ("", own)]
        others.sort(key=lambda each: (not each.is_copy, each.stage, each.step))
        is_of_this_job = all(each.manifest and each.manifest.job == config.job.name for each in others)
        if own is None and self._state.is_new_run and (is_of_this_job or config.asks_new_run):
            self._set_aside(found, "a new run begins")
        elif others:
            newest = others[-1]
            assert newest.manifest is not None
            # A machine that has never seen the job takes its name for proof, if the record agrees too.
            is_only_run = len({each.run_id for each in others}) == 1
            is_same_job = not self.run_ids and is_only_run and newest.manifest.job == config.job.name
            if not (is_same_job or config.accepts_changes):
                raise self._foreign(
                    newest, newest.manifest.job, [each for each in found if each.run_id == own]
                )
            if own is None:
                self.run_ids.append(own := newest.run_id)
            self._set_aside([each for each in others if each.run_id != own], "they are another run's")
        if not self.run_ids:
            self.run_ids = [self._checkpoints.ranks.gather(uuid.uuid4().hex[:12])[0]]
        return own or self.run_ids[0]

    def _foreign(self, found: FoundCheckpoint, job: str, own: list[FoundCheckpoint]) -> RefusalError:
        where = f"{found.path} in {self._config.job.copy_to}" if found.is_copy else found.path
        where += f" on {found.host}" if found.host else ""
        outcome = "go on from that checkpoint"
        if own:
            newest = max(own, key=lambda each: (each.stage, each.step))
            outcome = "set that aside and go on from its own"
            outcome += f" (checkpoint-{newest.step} on {newest.host})" if newest.host else ""
        return RefusalError(
            f"{where} belongs to run {found.run_id} of job {job}, which is not this one. "
            f"Give this job another folder or name, or restart it with --accept-changes to {outcome}, "
            f"or with {NEW_RUN}.",
            "another-run",
        )

    def _set_aside(self, unwanted: list[FoundCheckpoint], reason: str) -> None:
        folder = self._checkpoints.folder
        if not unwanted:
            return

        def move() -> None:
            for each in self._found_here():
                if each in unwanted:
                    move_aside(Path(each.path), folder)

        if self._copies and (copied := {each.path for each in unwanted if each.is_copy}):
            self._copies.in_turns(partial(self._copies.set_aside, copied))
        self._checkpoints.by_leader(move)
        self._found = [each for each in self._found if each not in unwanted]
        this_rank().say(f"set the earlier checkpoints of {folder} aside in {SET_ASIDE}: {reason}")

    def _choose_stage(self, setup: StageSetup) -> int:
        def changed(number: int, record: RunRecord) -> set[str]:
            return {each.name for each in setup.differences(record, self.saved_digests(number))}

        def misfit(number: int, record: RunRecord) -> tuple[int, int]:
            return len(changed(number, record)), setup.clues_against(record)

        if self._earlier and not (last := self._earlier[-1]).has_ended:
            # The script tries again by itself, perhaps with a smaller batch.
            before = RunRecord.of(last.record)
            is_same_process = self._checkpoints.ranks.gather(last.name.endswith(f"-{os.getpid()}"))[0]
            allowed = {GLOBAL_BATCH, LENGTH} if is_same_process else set()
            if changed(last.number, before) <= allowed and not setup.clues_against(before):
                self.retried = last
                return last.number
        records: dict[int, RunRecord | None] = {each.stage: None for each in self._found}
        for number in range(1, max(records, default=0) + len(self._state.stages) + 1):
            newest = self.newest_with_record(number)
            known = self._state.stages.get(stage_key(self._checkpoints.folder, number))
            if newest and newest.record:
                records[number] = RunRecord.of(newest.record)
            elif known and known["record"]:
                records[number] = RunRecord.of(known["record"])
        visited = {stage.number for stage in self._earlier}
        number = stage_folders.choose(records, visited, misfit, bool(setup.record.loaded))
        if (record := records.get(number)) and self._is_between_stages(record, setup):
            is_reseeded = SCRIPT_SEED in changed(number, record)
            if is_reseeded or setup.differences(record, self.saved_digests(number), is_relaunch=True):
                return max(records) + 1
        return number

    def _is_between_stages(self, record: RunRecord, setup: StageSetup) -> bool:
        """Every stage so far has ended and the run has not, so a script that skips those is at a new one."""
        known = self._state.stages
        if self._state.has_finished or not known or not all(stage["has_ended"] for stage in known.values()):
            return False
        if any(stage_key(self._checkpoints.folder, each.stage) not in known for each in self._found):
            return False  # a machine that has only the copy does not know whether that one has ended
        if any(each.manifest and self.is_relaunch(each.manifest) for each in self._found):
            return True
        is_accepted = self._config.accepts_changes and self._config.state.from_step is None
        return is_accepted and record.length == setup.record.length
