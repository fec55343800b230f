"""Choosing the snapshot that the script is handed: on this node, and then among all nodes."""

import json
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.own_resume import arguments
from hostprep.node.supervisor.own_resume.copies import StoreCopies
from hostprep.node.supervisor.own_resume.script_folder import ScriptFolder, step_in_name
from hostprep.node.supervisor.own_resume.sending import is_whole
from hostprep.node.supervisor.own_resume.store import Launch, Store
from hostprep.protocol.channel import Channel
from hostprep.protocol.checkpoint_folder import SET_ASIDE, set_aside, steps_in
from hostprep.protocol.manifest import Manifest
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.run.record import NEW_RUN, require_accepted

START_OVER = "To begin again at step 0, restart the job with --from-step 0."
_ADOPTED = "adopted"
_MOST_OFFERED = 50


@dataclass(frozen=True)
class Offer:
    """What a node tells the others before a launch."""

    launch_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    run_id: str = ""
    saves: list[tuple[int, str]] = field(default_factory=list)  # steps and ids, newest first
    follows: bool = False  # it sees the first node's folder, which that one looks after
    lacks_first_save: bool = False  # it had begun one, and has sealed none
    is_whole: bool = False  # its newest would do for any node
    leftovers: list[int] = field(default_factory=list)  # steps that it had before it joined, and no copy has

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Offer":
        offer = cls(**json.loads(text or "{}"))
        return replace(offer, saves=[(step, save_id) for step, save_id in offer.saves])


def agreed_step(offers: list[Offer], names: list[str], folder: Path) -> int | None:
    """The newest save that every node has."""
    if len({offer.follows for offer in offers[1:]}) > 1:
        raise RefusalError(f"only some nodes share {folder}. Use a folder that all share, or a local one.")
    owners = {name: offer for name, offer in zip(names, offers, strict=True) if not offer.follows}
    if common := set.intersection(*(set(offer.saves) for offer in owners.values())):
        return max(common)[0]
    lacking = [name for name, offer in owners.items() if not offer.saves]
    if len(lacking) == len(owners) or (lacking and all(owners[name].lacks_first_save for name in lacking)):
        return None
    told = ", ".join(
        f"{name} has {f'step {it.saves[0][0]}' if it.saves else 'none'}" for name, it in owners.items()
    )
    raise RefusalError(
        f"the nodes have no checkpoint in common ({told}), and do not share {folder}. If a node was "
        "replaced, put the one that saved them back. Otherwise put that folder on shared storage, or set "
        f"checkpoints.copy_to, from which a node gets what it lacks. {START_OVER}",
        "no-checkpoint",
    )


def step_to_catch_up_with(offers: list[Offer]) -> int | None:
    """The others' newest, if they can pass it on, and a node's leftovers would take the run back from it."""
    owners = [offer for offer in offers if not offer.follows]
    others = [offer for offer in owners if offer.saves and not offer.leftovers]
    if not any(offer.is_whole for offer in others):
        return None
    newest, _ = max(set.intersection(*(set(offer.saves) for offer in others)), default=(0, ""))
    common, _ = max(set.intersection(*(set(offer.saves) for offer in owners)), default=(0, ""))
    is_held_back = any(offer.leftovers and (not common or common in offer.leftovers) for offer in owners)
    return newest if is_held_back and common < newest else None


class Choice:
    """For one launch. Nothing is moved unless training can go on afterwards."""

    def __init__(
        self, config: RuntimeConfig, store: Store, copies: StoreCopies | None, launch: Launch
    ) -> None:
        self.chosen: Manifest | None = None
        self._config, self._state = config, config.state
        self._store, self._copies, self._launch = store, copies, launch
        self._folder, self._channel = ScriptFolder(store), Channel(Path(config.job.state_dir))
        self._unreachable: RefusalError | None = None

    def offer(self, may_adopt: bool) -> Offer:
        self._look_at_copies()
        run_id = self._choose_run()
        if (step := self._state.from_step) is not None:
            self.go_back_to(step)
        else:
            if may_adopt:
                self._adopt(run_id)
            self._choose_newest()
        known = {} if step is not None else self._known()
        known |= {self.chosen.step: self.chosen} if self.chosen else {}
        saves = sorted(((step, sealed.save_id) for step, sealed in known.items()), reverse=True)
        has_begun = self._channel.has_own_save() and not self._state.checkpoint
        whole = self.chosen is not None and is_whole(self.chosen)
        return Offer(
            self._launch.id, run_id, saves[:_MOST_OFFERED], lacks_first_save=has_begun, is_whole=whole
        )

    def go_back_to(self, step: int | None) -> None:
        if self._unreachable:
            raise self._unreachable  # its later checkpoints would come back at the next launch
        if step and (problem := self._obtain(step)):
            steps = ", ".join(map(str, sorted(self._known()))) or "none"
            raise RefusalError(f"cannot go back to step {step}: {problem}. Steps: {steps}.", "no-checkpoint")
        self._settle_on(step or None, {})

    def amend(self, sealed: Manifest) -> None:
        """The chosen one has got more files."""
        self.chosen = sealed
        self._folder.put_in_place(sealed)

    def reject(self, step: int, problem: str) -> None:
        """So that the next offer leaves it out."""
        self._set_aside({step: problem})

    def _choose_newest(self) -> None:
        rejected: dict[int, str] = {}
        for step in sorted({*steps_in(self._store.folder), *self._known()}, reverse=True):
            if (problem := self._obtain(step)) is None:
                return self._settle_on(step, rejected)
            rejected[step] = problem
        if self._unreachable:
            raise self._unreachable
        if rejected or self._state.checkpoint:
            problems = "; ".join(f"step {step}: {problem}" for step, problem in rejected.items())
            raise self._none_usable(problems or "those that it had are gone")
        return self._settle_on(None, {})

    def _settle_on(self, step: int | None, rejected: dict[int, str]) -> None:
        self.chosen = None if step is None else self._store.manifests()[step]
        if self.chosen:
            self._compare(self.chosen)
        parts = self._copies.parts.values() if self._copies else ()
        later = {at for at in (*steps_in(self._store.folder), *(it.step for it in parts)) if at > (step or 0)}
        self._set_aside(
            {at: rejected.get(at, f"the job goes back to step {step or 0}") for at in sorted(later)}
        )
        self._folder.put_in_place(self.chosen)

    def _set_aside(self, reasons: dict[int, str]) -> None:
        if copies := self._copies:
            copies.set_aside([name for name, part in copies.parts.items() if part.step in reasons])
        for step in reasons.keys() & steps_in(self._store.folder):
            set_aside(self._store.folder, step)
            say(f"set step {step} aside in {self._store.folder / SET_ASIDE}: {reasons[step]}")

    def _known(self) -> dict[int, Manifest]:
        copied = self._copies.restorable() if self._copies else {}
        return {step: next(iter(parts.values())) for step, parts in copied.items()} | self._store.manifests()

    def _obtain(self, step: int) -> str | None:
        """Returns what is wrong with it."""
        problem = self._store.damage(step) if self._store.path(step).exists() else "it is missing"
        if problem and (copies := self._copies) and step in copies.restorable():
            try:
                damage = copies.restore(step)
            except OSError as error:
                raise unreachable(copies, error) from error
            if damage:
                return f"{problem}, and in its copy {damage}"
            say(f"restored the checkpoint of step {step} from {copies.where} (here, {problem})")
            return None
        return problem

    def _look_at_copies(self) -> None:
        if copies := self._copies:
            try:
                copies.look()
            except OSError as error:
                self._unreachable = unreachable(copies, error)

    def _choose_run(self) -> str:
        state, copies = self._state, self._copies
        local, copied = self._store.manifests(), copies.parts if copies else {}
        found = sorted((*local.values(), *copied.values()), key=lambda sealed: sealed.step)
        own = next((run_id for run_id in state.run_ids if any(it.run_id == run_id for it in found)), None)
        others = [sealed for sealed in found if sealed.run_id != own]
        if others and not (own is None and state.is_new_run):
            # A machine that has never seen the job takes its name for proof, if the arguments agree too.
            is_same_job = not state.run_ids and len({sealed.run_id for sealed in others}) == 1
            if not (is_same_job or self._config.accepts_changes):
                raise RefusalError(
                    f"the checkpoint of step {others[-1].step} in {self._store.folder} or its copy belongs "
                    f"to run {others[-1].run_id}, which is not this one. Give this job another name, or "
                    f"restart it with --accept-changes to go on from {'its own' if own else 'there'}, or "
                    f"with {NEW_RUN}.",
                    "another-run",
                )
            own = own or others[-1].run_id
        if copies:
            copies.set_aside([name for name, part in copied.items() if part.run_id != own])
        for step in (step for step, sealed in local.items() if sealed.run_id != own):
            set_aside(self._store.folder, step)
        return own or next(iter(state.run_ids), self._launch.run_id)

    def _adopt(self, run_id: str) -> None:
        """What the script saved before the job had `resume:`, or where the runtime could not see it."""
        known, state = self._known(), self._state
        newest = known[max(known)] if known else None
        is_fresh = state.is_new_run and state.began is None
        if self._unreachable or is_fresh or self._channel.has_own_save():
            return
        if newest and not newest.save_id.startswith(_ADOPTED):
            return
        since = (newest.progress or {})["changed"] if newest else 0
        saves, problems = self._folder.unsealed(since), []
        for index, save in enumerate(saves):
            path = self._store.pattern.base / save.paths[0]
            if newest and self._folder.is_that_of(save, newest):
                return
            if problem := self._folder.problem_of(save, saves[index + 1 : index + 2]):
                problems.append(f"{path}: {problem}")
                continue
            if not self._config.accepts_changes:
                self._folder.require_own(save)
            step = max(step_in_name(save) or state.saved_step or 0, max(known, default=0) + 1)
            self._store.snapshots.take(replace(save, step=step), is_final=True)
            list(self._store.seal_waiting(replace(self._launch, id=_ADOPTED, run_id=run_id)))
            say(f"adopted {path}, which hostprep did not see being saved but which looks complete")
            return
        if problems and not newest:
            raise self._none_usable("; ".join(problems))

    def _compare(self, sealed: Manifest) -> None:
        if sealed.start_id != self._config.start.id:
            changes = arguments.differences((sealed.record or {})["options"], self._launch.options)
            what = f"the checkpoint of step {sealed.step} in {self._store.pattern.base}"
            require_accepted(what, changes, (), self._config.accepts_changes)

    def _none_usable(self, problems: str) -> RefusalError:
        return RefusalError(
            f"no checkpoint in {self._store.pattern.base} is usable ({problems}). "
            f"Mount or restore them. {START_OVER}",
            "no-checkpoint",
        )


def unreachable(copies: StoreCopies, error: OSError) -> RefusalError:
    return RefusalError(f"cannot use the copies in {copies.where}: {error}", "copy-unreachable")
