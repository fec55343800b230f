"""Choosing the checkpoint that all ranks resume from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import SET_ASIDE, is_unfinished, set_aside, steps_in
from hostprep.protocol.manifest import Manifest, read_manifest
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints

_START_OVER = "To begin again at step 0, restart the job with --from-step 0."


class CheckpointLayout(Protocol):
    """What the files of a training library's checkpoint tell."""

    def is_sharded(self, names: Iterable[str]) -> bool:
        """Whether another number of ranks needs the files of all that saved it."""

    def saved_world_size(self, checkpoint: Path) -> int | None: ...

    def structural_problem(self, checkpoint: Path, step: int, ranks: list[int]) -> str | None:
        """For one without a manifest. `ranks` are those whose own files belong in this copy of it."""


@dataclass(frozen=True)
class _Verdict:
    problem: str | None = None
    unfinished: bool = False
    lacks_shards: bool = False
    save_id: str | None = None  # None without a manifest


class Resumption:
    """Every rank makes the same calls. Nothing is moved unless training can go on afterwards."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        copies: Copies | None,
        layout: CheckpointLayout,
        say: Callable[[str], None],
    ) -> None:
        self._layout = layout
        self._checkpoints = checkpoints
        self._copies = copies
        self._say = say
        self._folder = checkpoints.folder
        self._local = self._from_all_nodes(steps_in(self._folder))
        self._copied: set[int] = set()
        self._unreachable: RefusalError | None = None
        if copies:
            try:
                self._copied = self._from_all_nodes(copies.by_leader(copies.steps))
            except RefusalError as refusal:
                self._unreachable = refusal

    def newest(self, had_one: bool = False) -> int | None:
        """The newest step that is good on every node, or None to begin at 0. Newer ones are set aside."""
        rejected: dict[int, _Verdict] = {}
        for step in sorted(self._local | self._copied, reverse=True):
            verdict = self._obtain(step)
            if verdict.problem is None:
                self._set_aside({step: str(verdict.problem) for step, verdict in rejected.items()})
                return step
            if verdict.lacks_shards:
                raise self._unreachable or self._shards_refusal(step, verdict)
            rejected[step] = verdict
        if self._unreachable:
            raise self._unreachable
        if had_one or not all(verdict.unfinished for verdict in rejected.values()):
            # An emptied folder would have the next start begin at step 0.
            problems = "; ".join(f"checkpoint-{step}: {each.problem}" for step, each in rejected.items())
            raise RefusalError(
                f"no checkpoint in {self._folder} is usable ({problems or 'those that it had are gone'}). "
                f"Mount or restore them. {_START_OVER}",
                "no-checkpoint",
            )
        self._set_aside({step: str(verdict.problem) for step, verdict in rejected.items()})
        if rejected:
            self._say("starting over from step 0, since the first save never finished")
        return None

    def rewind(self, step: int) -> int | None:
        if self._unreachable:
            raise self._unreachable  # its later checkpoints would come back at the next start
        if step and (verdict := self._obtain(step)).problem:
            steps = ", ".join(map(str, sorted(self._local | self._copied))) or "none"
            raise RefusalError(
                f"cannot go back to step {step}: {verdict.problem}. Steps in {self._folder}: {steps}.",
                "no-checkpoint",
            )
        if copies := self._copies:
            copies.in_turns(partial(copies.set_aside_after, step))
        later = sorted((found for found in self._local if found > step), reverse=True)
        self._set_aside(dict.fromkeys(later, f"the job goes back to step {step}"))
        return step or None

    def bring_back(self, step: int) -> None:
        """An earlier checkpoint that will be needed, if some node lacks it and the copy has it."""
        is_lacking = not all(self._checkpoints.ranks.gather(self._checkpoints.path(step).is_dir()))
        if is_lacking and step in self._copied:
            self._obtain(step)

    def _obtain(self, step: int) -> _Verdict:
        verdicts = self._verdicts(step)
        if step in self._copied and any(verdict.problem for verdict in verdicts):
            verdicts = self._restore(step, verdicts)
        for rank, verdict in enumerate(verdicts):
            if verdict.problem is not None:
                where = "" if self._checkpoints.is_shared else f" on the node of rank {rank}"
                unfinished = step not in self._copied and any(each.unfinished for each in verdicts)
                return replace(verdict, problem=verdict.problem + where, unfinished=unfinished)
        save_ids = {verdict.save_id for verdict in verdicts}
        if len(save_ids - {None}) > 1:
            return _Verdict("the nodes hold parts of different saves")
        if None in save_ids:
            self._checkpoints.seal(step, world_size=self._world_size_of_unsealed(step))
            self._say(f"adopted {self._checkpoints.path(step)}, which has no manifest but looks complete")
        return _Verdict()

    def _restore(self, step: int, verdicts: list[_Verdict]) -> list[_Verdict]:
        copies, ranks = self._copies, self._checkpoints.ranks
        assert copies is not None
        problem = verdicts[ranks.rank].problem
        parts = copies.by_leader(lambda: copies.parts_for(step, self._needed_ranks) if problem else {})
        if not all(ranks.gather(bool(parts or not problem))):
            return verdicts
        is_restoring = parts and self._checkpoints.is_leader
        if is_restoring:
            self._say(f"restoring checkpoint-{step} from {copies.where}")
        restoring = self._checkpoints.at_length(
            lambda: copies.restore(step, parts) if is_restoring else None, copies.restored_so_far
        )
        damage = copies.by_leader(restoring.result)
        if damage:
            self._say(f"WARNING: the copy of checkpoint-{step} in {copies.where} is damaged: {damage}")
        elif parts:
            self._say(f"restored checkpoint-{step} from {copies.where} (here, {problem})")
        return self._verdicts(step)

    def _verdicts(self, step: int) -> list[_Verdict]:
        checkpoints = self._checkpoints
        # Sharers divide the files of one manifest, so all go by what the first of them found.
        found = checkpoints.by_leader(lambda: self._inspect(step))
        damage = checkpoints.damage(step, found.files if isinstance(found, Manifest) else {})
        own = found if isinstance(found, _Verdict) else _Verdict(damage, save_id=found.save_id)
        return checkpoints.ranks.gather(own)

    def _inspect(self, step: int) -> Manifest | _Verdict:
        path = self._checkpoints.path(step)
        if is_unfinished(self._folder, step):
            return _Verdict("its save never finished", unfinished=True)
        if not path.is_dir():
            return _Verdict("it is missing")
        try:
            manifest = read_manifest(path)
        except FileNotFoundError:
            size = self._world_size_of_unsealed(step)
            ranks = list(range(size)) if size else self._checkpoints.sharers
            return _Verdict(self._layout.structural_problem(path, step, ranks))
        except ValueError as error:
            return _Verdict(str(error))
        if lacking := sorted(set(self._needed_ranks(manifest)) - set(manifest.ranks)):
            named = f"{'ranks' if len(lacking) > 1 else 'rank'} {', '.join(map(str, lacking))}"
            return _Verdict(f"the files of {named} of {manifest.world_size} are missing", lacks_shards=True)
        return manifest

    def _needed_ranks(self, manifest: Manifest) -> Collection[int]:
        if manifest.world_size == self._checkpoints.ranks.size:
            return self._checkpoints.sharers
        # Shards are cut anew from all of them. Without shards, any node's part is the whole state.
        return range(manifest.world_size) if self._layout.is_sharded(manifest.files) else ()

    def _world_size_of_unsealed(self, step: int) -> int | None:
        checkpoints = self._checkpoints
        return self._layout.saved_world_size(checkpoints.path(step)) if checkpoints.is_shared else None

    def _shards_refusal(self, step: int, verdict: _Verdict) -> RefusalError:
        return RefusalError(
            f"{self._checkpoints.path(step)} cannot be resumed by these {self._checkpoints.ranks.size} "
            f"rank(s): {verdict.problem}. Run the job on the nodes that saved it, in the same order; with "
            "checkpoints.copy_to or a shared folder it can then move.",
            "world-size-changed",
        )

    def _set_aside(self, reasons: dict[int, str]) -> None:
        for step, reason in reasons.items():
            if step in self._local:
                self._checkpoints.by_leader(partial(set_aside, self._folder, step))
                self._say(f"set checkpoint-{step} aside in {self._folder / SET_ASIDE}: {reason}")

    def _from_all_nodes(self, steps: list[int]) -> set[int]:
        return {step for listed in self._checkpoints.ranks.gather(steps) for step in listed}
