"""Choosing the checkpoint that all ranks resume from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import SET_ASIDE, is_unfinished, set_aside, steps_in
from hostprep.protocol.manifest import Manifest, read_manifest
from hostprep.runtime.checkpoints.copies import Copies, Parts
from hostprep.runtime.checkpoints.disk_space import megabytes
from hostprep.runtime.checkpoints.folder import ELSEWHERE, Checkpoints
from hostprep.runtime.checkpoints.peers import Peers

_START_OVER = "To begin again at step 0, restart the job with --from-step 0."
_MISSING = "it is missing"


class CheckpointLayout(Protocol):
    """What the files of a training library's checkpoint tell."""

    def is_sharded(self, names: Iterable[str]) -> bool:
        """Whether another number of ranks needs the files of all that saved it."""

    def is_split(self, names: Iterable[str]) -> bool:
        """Whether a node's part with these files may hold only some of the weights or the optimizer."""

    def has_random_state(self, names: Collection[str], rank: int) -> bool: ...

    def saved_world_size(self, checkpoint: Path) -> int | None: ...

    def structural_problem(self, checkpoint: Path, step: int, ranks: list[int]) -> str | None:
        """For one without a manifest. `ranks` are those whose own files belong in this copy of it."""


@dataclass(frozen=True)
class _Verdict:
    problem: str | None = None
    unfinished: bool = False
    lacks_shards: bool = False
    save_id: str | None = None  # None without a manifest
    is_whole: bool = False  # any node can go on from this part alone
    lacks_large_files: bool = False  # that other nodes saved besides
    seeded: frozenset[int] = field(default_factory=frozenset)  # the ranks whose random state it has
    # Of a good part that is not whole, the ranks whose shards are not in it. Of all parts, those in none.
    other_shards: frozenset[int] = field(default_factory=frozenset)


def named_ranks(ranks: Collection[int]) -> str:
    first, last = min(ranks), max(ranks)
    if last - first + 1 == len(ranks) > 2:
        return f"ranks {first} to {last}"
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}"


class Resumption:
    """Every rank makes the same calls. Nothing is moved unless training can go on afterwards."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        copies: Copies | None,
        layout: CheckpointLayout,
        say: Callable[[str], None],
        hosts: Sequence[str] = (),
    ) -> None:
        """`hosts` has the name of each rank's node."""
        self._hosts = hosts
        self._peers = Peers(checkpoints, self._node(checkpoints.ranks.rank))
        self._leaders = checkpoints.from_leaders([checkpoints.ranks.rank])
        self._sealed: Manifest | None = None  # this node's, of the step that was verified last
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
        """The newest step that every node has or can get, or None to begin at 0. Newer ones are set aside."""
        rejected: dict[int, _Verdict] = {}
        for step in sorted(self._local | self._copied, reverse=True):
            verdict = self._obtain(step)
            if verdict.problem is None:
                self._set_aside({step: str(verdict.problem) for step, verdict in rejected.items()})
                self._peers.drop_draft()
                return step
            if verdict.lacks_shards:
                raise self._unreachable or self._shards_refusal(step, verdict)
            rejected[step] = verdict
        if self._unreachable:
            raise self._unreachable
        for step, verdict in rejected.items():
            if verdict.other_shards and not verdict.unfinished:
                raise self._lost_shards_refusal(step, verdict)
        if had_one or not all(verdict.unfinished for verdict in rejected.values()):
            # An emptied folder would have the next start begin at step 0.
            problems = "; ".join(f"checkpoint-{step}: {each.problem}" for step, each in rejected.items())
            raise RefusalError(
                f"no checkpoint in {self._folder} is usable ({problems or 'those that it had are gone'}). "
                f"{self._way_back} {_START_OVER}",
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
        self._peers.drop_draft()
        return step or None

    def bring_back(self, step: int) -> None:
        """An earlier checkpoint that will be needed, if some node lacks it and another or the copy has it."""
        is_lacking = not all(self._checkpoints.ranks.gather(self._checkpoints.path(step).is_dir()))
        if is_lacking and step in self._local | self._copied:
            self._obtain(step)

    def _obtain(self, step: int) -> _Verdict:
        verdicts = self._verdicts(step)
        if step in self._copied and any(verdict.problem for verdict in verdicts):
            verdicts = self._restore(step, verdicts)
        if senders := self._senders(verdicts):
            verdicts = self._fetch(step, verdicts, senders)
        if any(verdict.problem for verdict in verdicts):
            return self._rejection(step, verdicts)
        save_ids = {verdict.save_id for verdict in verdicts}
        if len(save_ids - {None}) > 1:
            return _Verdict("the nodes hold parts of different saves")
        if None in save_ids:
            self._checkpoints.seal(step, world_size=self._world_size_of_unsealed(step))
            self._say(f"adopted {self._checkpoints.path(step)}, which has no manifest but looks complete")
        return _Verdict()

    def _rejection(self, step: int, verdicts: list[_Verdict]) -> _Verdict:
        bad = [rank for rank in self._leaders if verdicts[rank].problem]
        first_nodes = {verdicts[rank].problem: rank for rank in reversed(bad)}  # of each problem
        problem = ", and ".join(
            f"{verdicts[rank].problem}{'' if self._checkpoints.is_shared else f' on {self._node(rank)}'}"
            for rank in sorted(first_nodes.values())
        )
        unfinished = step not in self._copied and any(each.unfinished for each in verdicts)
        others = [each.other_shards for each in verdicts if each.other_shards]
        lost = frozenset.intersection(*others) if others else frozenset()
        return replace(verdicts[bad[0]], problem=problem, unfinished=unfinished, other_shards=lost)

    def _restore(self, step: int, verdicts: list[_Verdict]) -> list[_Verdict]:
        copies, ranks = self._copies, self._checkpoints.ranks
        assert copies is not None
        problem = verdicts[ranks.rank].problem
        saves = {verdict.save_id for verdict in verdicts if verdict.is_whole}

        def find() -> Parts:
            parts = copies.parts_for(step, self._wanted_ranks) or copies.parts_for(step, self._needed_ranks)
            # Another save of the same step is from a launch that was lost.
            return parts if not saves or all(part.save_id in saves for part in parts.values()) else {}

        parts = copies.by_leader(lambda: find() if problem else {})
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

    def _senders(self, verdicts: list[_Verdict]) -> dict[int, int]:
        """By receiver. A node at another rank than before also takes the part that has its random states."""
        whole = [rank for rank in self._leaders if verdicts[rank].is_whole]
        if self._checkpoints.is_shared or len({verdicts[rank].save_id for rank in whole}) != 1:
            return {}
        senders: dict[int, int] = {}
        for sharers in self._checkpoints.from_leaders([self._checkpoints.sharers]):
            own, busy = verdicts[sharers[0]], list(senders.values())
            seeded = {rank: len(verdicts[rank].seeded.intersection(sharers)) for rank in whole}
            best = max(
                whole, key=lambda it: (not verdicts[it].lacks_large_files, seeded[it], -busy.count(it))
            )
            if verdicts[best].lacks_large_files and own.problem != _MISSING:
                continue  # this node may have them in the checkpoint before
            if own.problem or (own.is_whole and seeded[best] > seeded[sharers[0]]):
                senders[sharers[0]] = best
        return senders

    def _fetch(self, step: int, verdicts: list[_Verdict], senders: dict[int, int]) -> list[_Verdict]:
        rank = self._checkpoints.ranks.rank
        manifests = self._checkpoints.ranks.gather(self._sealed if rank in senders.values() else None)
        for receiver, sender in senders.items():
            sealed, why = manifests[sender], verdicts[receiver].problem or "it is other ranks' part"
            assert sealed is not None
            self._say(
                f"sending checkpoint-{step} ({megabytes(sealed.size)}) from {self._node(sender)} to "
                f"{self._node(receiver)} (there, {why})"
            )
            if elsewhere := (sealed.progress or {}).get(ELSEWHERE):
                self._say(f"WARNING: it comes without {', '.join(elsewhere)}, which other nodes saved")
        self._peers.fetch(step, senders, manifests[senders[rank]] if rank in senders else None)
        # Both ends have verified it, so it is not read a third time.
        leaders = self._checkpoints.ranks.gather(self._checkpoints.sharers[0])
        return [verdicts[senders.get(leader, leader)] for leader in leaders]

    def _verdicts(self, step: int) -> list[_Verdict]:
        checkpoints = self._checkpoints
        # Sharers divide the files of one manifest, so all go by what the first of them found.
        found = checkpoints.by_leader(lambda: self._inspect(step))
        damage = checkpoints.damage(step, found.files if isinstance(found, Manifest) else {})
        if isinstance(found, _Verdict):
            return checkpoints.ranks.gather(found)
        self._sealed = found
        is_whole = not damage and self._is_whole(found)
        ranks = range(checkpoints.ranks.size) if checkpoints.is_leader and not checkpoints.is_shared else ()
        seeded = frozenset(rank for rank in ranks if self._layout.has_random_state(found.files, rank))
        others = frozenset(() if damage or is_whole else range(found.world_size)).difference(found.ranks)
        own = _Verdict(damage, save_id=found.save_id, is_whole=is_whole, seeded=seeded, other_shards=others)
        return checkpoints.ranks.gather(replace(own, lacks_large_files=ELSEWHERE in (found.progress or {})))

    def _inspect(self, step: int) -> Manifest | _Verdict:
        path = self._checkpoints.path(step)
        if is_unfinished(self._folder, step):
            return _Verdict("its save never finished", unfinished=True)
        if not path.is_dir():
            return _Verdict(_MISSING)
        try:
            manifest = read_manifest(path)
        except FileNotFoundError:
            size = self._world_size_of_unsealed(step)
            ranks = list(range(size)) if size else self._checkpoints.sharers
            return _Verdict(self._layout.structural_problem(path, step, ranks))
        except ValueError as error:
            return _Verdict(str(error))
        if lacking := sorted(set(self._needed_ranks(manifest)) - set(manifest.ranks)):
            problem = f"the files of {named_ranks(lacking)} of {manifest.world_size} are missing"
            # A node that returns at another rank has that one's parts in the copy, up to some step.
            is_copied = bool(self._copied) and manifest.world_size == self._checkpoints.ranks.size
            return _Verdict(problem, lacks_shards=not is_copied)
        return manifest

    def _is_whole(self, manifest: Manifest) -> bool:
        return len(manifest.ranks) == manifest.world_size or not self._layout.is_split(manifest.files)

    def _needed_ranks(self, manifest: Manifest) -> Collection[int]:
        return self._wanted_ranks(manifest) if self._layout.is_split(manifest.files) else ()

    def _wanted_ranks(self, manifest: Manifest) -> Collection[int]:
        if manifest.world_size == self._checkpoints.ranks.size:
            return self._checkpoints.sharers
        # Shards are cut anew from all of them. Without shards, any node's part is the whole state.
        return range(manifest.world_size) if self._layout.is_split(manifest.files) else ()

    def _node(self, rank: int) -> str:
        return self._hosts[rank] if self._hosts else f"the node of rank {rank}"

    @property
    def _way_back(self) -> str:
        if self._checkpoints.is_shared:
            return "Mount or restore them."
        return "Mount or restore them, or put a node that has one back into the job."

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

    def _lost_shards_refusal(self, step: int, verdict: _Verdict) -> RefusalError:
        return RefusalError(
            f"checkpoint-{step} of {self._folder} is sharded, and no node has a good part with the shards of "
            f"{named_ranks(verdict.other_shards)} ({verdict.problem}). Nothing has been moved. Bring back "
            f"the node that saved that part, or put its checkpoint-{step} into that folder from its disk or "
            "from a copy. Only if the part is gone for good, restart the job with --from-step 0.",
            "no-checkpoint",
        )

    def _set_aside(self, reasons: dict[int, str]) -> None:
        for step, reason in reasons.items():
            if step in self._local:
                self._checkpoints.by_leader(partial(set_aside, self._folder, step))
                self._say(f"set checkpoint-{step} aside in {self._folder / SET_ASIDE}: {reason}")

    def _from_all_nodes(self, steps: list[int]) -> set[int]:
        return {step for listed in self._checkpoints.ranks.gather(steps) for step in listed}
