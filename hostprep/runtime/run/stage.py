"""One stage of a run: the checkpoint that it goes on from, and the settings under which it may.

Every rank makes the same calls in the same order.
"""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import STAGES, stage_key
from hostprep.protocol.heartbeat import StageLog
from hostprep.protocol.manifest import Manifest, read_manifest
from hostprep.runtime.checkpoints import lineage
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.resume import Resumption
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run import knowledge
from hostprep.runtime.run.data_summary import DataSummary, likeness
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.run.identity import Identity
from hostprep.runtime.run.record import (
    INHERITED_WEIGHTS,
    LOADED_WEIGHTS,
    MODEL,
    NEW_RUN,
    Difference,
    RunRecord,
    StageSetup,
    listed,
    require_accepted,
)
from hostprep.runtime.run.weights import Weights

_POLL_SECONDS = 0.02


class RunStage:
    def __init__(self, framework: Framework, checkpoints: Checkpoints, copies: Copies | None) -> None:
        self.resumed: Manifest | None = None
        self.saved_record = RunRecord()  # that of the checkpoint which is resumed
        self.changes: list[Difference] = []  # from that, which the user has accepted
        self.is_accepting = False
        self.launches: list[lineage.Launch] = []  # that have led here, this one the last
        self._framework = framework
        self._checkpoints = checkpoints
        self._copies = copies
        self._logging = threading.Lock()
        self._reporter = reporter = this_rank()
        self._ranks = ranks = checkpoints.ranks
        own = reporter.channel.runtime_config()
        configs = ranks.gather(own)
        self._hosts = [] if checkpoints.is_shared else [each.job.hosts[each.job.rank] for each in configs]
        self._earlier: list[StageLog] = ranks.gather(reporter.channel.stages())[0]
        launched = checkpoints.by_leader(lambda: knowledge.last_launches(checkpoints.folder))
        self._configs = knowledge.best_informed(configs, ranks.gather(launched))
        if not checkpoints.is_shared:
            self._configs = [knowledge.as_seen_here(each, own.job) for each in self._configs]
            self._earlier = [knowledge.logged_here(stage, configs[0].job, own.job) for stage in self._earlier]
        jobs = [each.job for each in configs]
        self._identity = Identity(checkpoints, copies, self._configs[0], self._earlier, self._hosts, jobs)
        self._known = self._configs[0].state.stages

    @property
    def record(self) -> RunRecord:
        return self._setup.record

    @property
    def may_train_on(self) -> bool:
        """Whether the user means the last stage to go on although the script had ended it."""
        return self.is_accepting and self._is_last

    @property
    def had_ended(self) -> bool:
        return self.key in self._known and self._known[self.key]["has_ended"]

    @property
    def has_predecessors(self) -> bool:
        return self.key != next(iter([*self._known, *(stage.key for stage in self._earlier)]), self.key)

    @property
    def _is_last(self) -> bool:
        return self.key == list(self._known or [self.key])[-1]

    def has_changed(self, *names: str) -> bool:
        return any(change.name in names for change in self.changes)

    def open(self, saves: bool) -> tuple[int, int] | None:
        """The step to go on from, and the best one."""
        framework, checkpoints, say = self._framework, self._checkpoints, self._reporter.say
        self._ask_for_links("restore")
        own = StageSetup(RunRecord())
        if self._ranks.rank == 0:
            trained = {digest for stage in self._earlier for digest in stage.trained_weights}
            own = Weights(framework).setup(framework.describe(), trained)
        self._setup = self._ranks.gather(own)[0]
        owner = self._identity.take_folder(self._setup, framework)
        self.key = stage_key(checkpoints.folder, owner.stage)
        if owner.stage > 1:
            say(f"this is stage {owner.stage} in {checkpoints.folder}; the others have moved to {STAGES}")
        resumption = Resumption(checkpoints, self._copies, framework.layout, say, self._hosts)
        step = self._choose(resumption)
        self._note_launch(step)
        if step is not None:
            self._hold_against(checkpoints.path(step))
        run_ids, stored = self._identity.run_ids, self.record.stored()
        self._log = StageLog(self.key, str(checkpoints.folder), owner.stage, run_ids, stored, saves)
        self._log.is_sealed, self._log.is_shared = step is not None, checkpoints.is_shared
        if retried := self._identity.retried:
            self._log = replace(self._log, name=retried.name, has_trained=retried.has_trained)
        self._write_log()
        if step is None:
            return None
        if best := checkpoints.by_leader(lambda: framework.best_step(checkpoints.path(step))):
            resumption.bring_back(best)
        return step, best or step

    def amend(self, settings: dict[str, str], data: DataSummary | None = None) -> None:
        """With what shows only once the framework has set training up. The first rank's counts."""
        settings, data = self._ranks.gather((settings, data))[0]
        self.record.settings |= settings
        self.record.data = data or self.record.data
        if self.resumed:
            self._judge(self.saved_record, self.resumed)
        self._log.record = self.record.stored()
        self._write_log()

    def begin(self, has_steps_left: bool) -> None:
        """The record is complete, and no step has been taken."""
        if self.record.data is None or self.record.data.sample is None:
            self._reporter.say("WARNING: the training rows cannot be read ahead, so they are not compared")
        if self.resumed is None:
            return
        say, old, new = self._reporter.say, self.saved_record, self.record
        changes = listed(self.changes)
        if not has_steps_left and changes and self._is_last:
            raise RefusalError(
                f"training had ended at step {self.resumed.step}, so the new settings would have no effect "
                f"({changes}). Raise the steps or epochs too, or restart the job with {NEW_RUN}.",
                "settings-changed",
            )
        if changes:
            say(f"going on with {changes}" if has_steps_left else f"WARNING: no step is left for {changes}")
        if self.has_changed(LOADED_WEIGHTS):
            say("WARNING: the checkpoint's weights replace those of the new model that are trained")
        if likeness(old.data, new.data, True) not in ("same", "other"):
            say(
                "WARNING: the data looks like the same in another order, so this epoch may repeat some rows "
                "and miss others. Seed its shuffle to avoid that."
            )
        if (not has_steps_left and changes) or (self.resumed.record is None and not changes):
            self._checkpoints.adopt(self.resumed.step, new.stored())

    def note_step(self) -> None:
        if not self._log.has_trained:
            self._log.has_trained = True
            self._write_log()

    def note_seal(self) -> None:
        """From the thread that seals, since the rank may not live to see the next step."""
        if not (self._log.is_sealed and self._log.has_trained):
            self._log.has_trained = self._log.is_sealed = True
            self._write_log()

    def end(self, digests: dict[str, str]) -> None:
        if self._log.saves:  # or it is trained anew in each launch, and need not come out the same
            before = self._setup.digests
            self._log.trained_weights = [each for name, each in digests.items() if before.get(name) != each]
        self._log.has_ended = True
        self._write_log()
        if stage_key(self._checkpoints.folder, self._log.number + 1) in self._known:
            self._ask_for_links("link")

    def _ask_for_links(self, action: Literal["restore", "link"]) -> None:
        """They bring back what the script deletes on its way to a stage."""
        reporter = self._reporter
        if reporter.is_first_on_node and reporter.channel.runtime_config().has_links:
            with contextlib.suppress(OSError):
                request = reporter.channel.ask_for_links(action, self._checkpoints.folder)
                while request.is_symlink():
                    time.sleep(_POLL_SECONDS)
        self._ranks.gather(action)

    def _choose(self, resumption: Resumption) -> int | None:
        configs, rewound = self._configs, self._reporter.heartbeat.rewound
        last = configs[0].last_stage
        # Once one node has forgotten the request, all had carried it out.
        step = configs[0].state.from_step if len({each.state.from_step for each in configs}) == 1 else None
        if not (last == self.key or (last is None and not self._earlier)):
            step = None
        if self._must_begin_again() or any(self.key in each.state.stale for each in configs):
            step = 0
        if step is not None and not self._identity.retried:
            chosen = resumption.rewind(step)
            rewound.append(self.key)
            return chosen
        state = self._known.get(self.key)
        had_one = state is not None and state["is_sealed"] and (self.key == last or not state["has_ended"])
        chosen = resumption.newest(had_one and self.key not in rewound)
        if chosen is None and state is None and last and not self._earlier:
            self._require_same_folder(last)
        return chosen

    def _note_launch(self, step: int | None) -> None:
        before = self._identity.launches(self._checkpoints.owner.stage)
        self.launches = launches = self._ranks.gather(lineage.extended(before, step or 0))[0]
        self._checkpoints.owner = replace(self._checkpoints.owner, launched=lineage.time_of(launches))
        if step and self.key in self._reporter.heartbeat.rewound:
            # A node that is away may return before the next save, with the steps that were just given up.
            self._checkpoints.amend(step, lambda sealed: lineage.marked(sealed, launches))

    def _must_begin_again(self) -> bool:
        """Holds the launch against the newest record, before anything is fetched or set aside."""
        newest = self._identity.newest_with_record(self._checkpoints.owner.stage)
        if newest is None or newest.record is None:
            return False
        self.is_accepting = self._identity.accepts(newest)
        differences = self._differences(RunRecord.of(newest.record), newest)
        if self.is_accepting and any(each.name == INHERITED_WEIGHTS for each in differences):
            self._reporter.say("this stage begins again, since the stage that it builds on has changed")
            return True
        if self.is_accepting and self._identity.has_only_diverged(self._checkpoints.owner.stage):
            self._reporter.say("this stage begins again, since none of its checkpoints is finite")
            return True
        self._refuse_unless_accepted(differences, newest)
        return False

    def _hold_against(self, checkpoint: Path) -> None:
        def read(name: str) -> bytes | None:
            return (checkpoint / name).read_bytes() if (checkpoint / name).exists() else None

        def load() -> tuple[Manifest, RunRecord]:
            sealed = read_manifest(checkpoint)
            if sealed.record is None:
                return sealed, self._framework.record_of(read, sealed.world_size, self.record)
            return sealed, RunRecord.of(sealed.record)

        sealed, old = self._ranks.gather(self._checkpoints.by_leader(load))[0]
        newest = self._identity.newest_with_record(self._checkpoints.owner.stage)
        if newest and newest.record != sealed.record:
            # That one is damaged or given up, and the user had accepted what changed before it.
            self.is_accepting |= newest.step > sealed.step
        self.is_accepting |= self._identity.accepts(sealed)
        self.resumed, self.saved_record = sealed, old
        self._judge(old, sealed)
        if (old.loaded or old.inherited) and not self.has_changed(LOADED_WEIGHTS):
            # The script may have loaded a checkpoint's weights by itself this time.
            record = self.record
            record.source, record.loaded, record.inherited = old.source, old.loaded, old.inherited

    def _judge(self, old: RunRecord, sealed: Manifest) -> None:
        self.changes = self._differences(old, sealed)
        self._refuse_unless_accepted(self.changes, sealed)

    def _differences(self, old: RunRecord, sealed: Manifest) -> list[Difference]:
        saved = self._identity.saved_digests(self._checkpoints.owner.stage)
        has_finished = self._configs[0].state.has_finished
        return self._setup.differences(old, saved, self._identity.is_relaunch(sealed), has_finished)

    def _refuse_unless_accepted(self, differences: list[Difference], sealed: Manifest) -> None:
        checkpoint = f"checkpoint-{sealed.step} of {self._checkpoints.folder}"
        require_accepted(checkpoint, differences, (MODEL, *self._framework.cannot_change), self.is_accepting)

    def _require_same_folder(self, last: str) -> None:
        state = self._known.get(last)
        if state is None or not state["is_sealed"] or self._configs[0].accepts_changes:
            return
        record = state["record"]
        if not state["has_ended"] or (record and not self._setup.differences(RunRecord.of(record))):
            raise RefusalError(
                f"the script now saves to {self.key}, which is empty, and its checkpoints are in {last}. "
                "Give it the same folder at every launch, or restart the job with --accept-changes to train "
                f"this as another stage, or with {NEW_RUN}.",
                "no-checkpoint",
            )

    def _write_log(self) -> None:
        if self._reporter.is_first_on_node:
            # A full system disk must not end a run whose checkpoints go elsewhere.
            with self._logging, contextlib.suppress(OSError):
                self._reporter.channel.log_stage(self._log)
