"""A folder of checkpoints, as all ranks work on it together.

Every rank calls each method of `Checkpoints` at the same point. Ranks that see the same folder share the
reading, and the first of them does the renaming and deleting.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from hostprep.atomic import sync
from hostprep.errors import RefusalError
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import saving_mark, steps_in
from hostprep.protocol.manifest import Fingerprint, Manifest
from hostprep.runtime.checkpoints import hidden_saves, late_files, lineage, small_files
from hostprep.runtime.checkpoints.transfer import Links

T = TypeVar("T")

_LOOK_SECONDS = 0.5
# In a manifest's `progress`: files of the same save that only other nodes have.
ELSEWHERE = "elsewhere"
EXTRA_KEPT = 2


class Ranks(Protocol):
    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Wait for all ranks, and return the value of each in rank order."""


@dataclass(frozen=True)
class Owner:
    """The stage and run that work in a folder."""

    stage: int = 1
    run_id: str = ""
    job: str = ""
    start_id: str = ""
    launched: int = 0  # the time of its launch, as in its lineage; 0 for whoever only tidies up

    def owns(self, sealed: Manifest) -> bool:
        return sealed.train_call == self.stage and sealed.run_id in ("", self.run_id)

    def require_no_successor(self, found: Iterable[Manifest | None]) -> None:
        """Ranks that were cut off, or frozen, may find that the run has gone on without them."""
        for sealed in filter(None, found if self.launched else ()):
            if self.owns(sealed) and lineage.time_of(lineage.launches_of(sealed)) > self.launched:
                reason = f"a later launch of this run has sealed checkpoint-{sealed.step} on other nodes"
                raise RefusalError(f"{reason}, so this one must not save. Stop the job here.", "taken")

    def label(self, sealed: Manifest) -> Manifest:
        return replace(
            sealed, train_call=self.stage, run_id=self.run_id, job=self.job, start_id=self.start_id
        )


def surplus(steps: list[int], limit: int, keep: set[int]) -> list[int]:
    """The oldest of the sorted `steps` beyond `limit`, as with save_total_limit, but none of `keep`."""
    return [step for step in steps if step not in keep][: max(len(steps) - limit, 0)]


def _delete(checkpoint: Path) -> None:
    """The manifest goes last, so that what a kill leaves still shows whose it was."""
    with contextlib.suppress(OSError):
        for entry in [] if checkpoint.is_symlink() else list(checkpoint.iterdir()):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != manifest.FILE_NAME:
                entry.unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)


class Checkpoints:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self.ranks = ranks
        self.owner = Owner()
        self.on_progress: Callable[[], None] = lambda: None
        folder.mkdir(parents=True, exist_ok=True)
        self.sharers = self._find_sharers()
        self.is_leader = self.sharers[0] == ranks.rank

    @property
    def is_shared(self) -> bool:
        return len(self.sharers) == self.ranks.size

    @property
    def links(self) -> Links:
        """Ranks on several nodes have them."""
        return cast(Links, self.ranks)

    def through(self, ranks: Ranks) -> Checkpoints:
        """The same folder, for a thread that talks to the other ranks by itself."""
        twin = copy.copy(self)
        twin.ranks = ranks
        return twin

    def by_leader(self, work: Callable[[], T]) -> T:
        """Have the first sharer do it, and give its result to the others. A failure reaches every rank."""
        outcome: object = None
        if self.is_leader:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
        outcomes = self.ranks.gather(outcome)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return cast(T, outcomes[self.sharers[0]])

    def at_length(self, work: Callable[[], T], progress: Callable[[], object]) -> Future[T]:
        """For work that may take hours. All ranks count as alive while that of any gets on."""
        with ThreadPoolExecutor(1) as pool:
            future, before = pool.submit(work), None
            while True:
                wait([future], _LOOK_SECONDS)
                now = self.ranks.gather((future.done(), progress()))
                if all(is_done for is_done, _ in now):
                    return future
                if now != before:
                    self.on_progress()
                before = now

    def from_leaders(self, items: list[T]) -> list[T]:
        """The items of the first sharer of each folder, joined."""
        return [item for listed in self.ranks.gather(items if self.is_leader else []) for item in listed]

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def begin_save(self, step: int) -> None:
        """Mark the save, so that what a kill leaves of it is never taken for a checkpoint to adopt."""
        if any(probe.exists() for probe in self._unseen):
            raise late_files.refusal(self.folder)
        if (there := manifest.manifest_if_any(self.path(step))) and not self.owner.owns(there):
            raise RefusalError(
                f"job {there.job} has saved {self.path(step)} meanwhile. Give each job its own folder.",
                "taken",
            )
        self.owner.require_no_successor(self._manifests().values() if self.is_leader else [there])
        saving_mark(self.folder, step).touch()
        (self.path(step) / manifest.FILE_NAME).unlink(missing_ok=True)
        if self.is_leader:
            sync(self.folder)

    def seal(
        self,
        step: int,
        world_size: int | None = None,
        is_split: Callable[[Iterable[str]], bool] = lambda _: True,
        on_sealed: Callable[[], None] = lambda: None,
        **facts: Any,
    ) -> Manifest:
        """Returns once it is sealed on every node. `world_size` is for one that other ranks have saved."""
        checkpoint = self.path(step)

        def sync_and_read(name: str) -> Fingerprint | None:
            try:
                sync(checkpoint / name)
                return manifest.fingerprint(checkpoint / name)
            except FileNotFoundError:
                if manifest.is_note(name, sizes[name]):
                    return None
                raise

        save_id = self.ranks.gather(uuid.uuid4().hex)[0]  # and by now every rank has saved
        # NFS may not list another node's new files yet, so all sharers' listings are joined.
        sizes = self._join(manifest.list_files(checkpoint))
        ranks = list(range(world_size)) if world_size else self.sharers
        if not self.is_shared and not any(self.ranks.gather(is_split(sizes))):
            completed = self._complete(checkpoint, sizes)
            sizes, ranks = completed.sizes, completed.ranks
            if completed.elsewhere:
                facts["progress"] = {**facts.get("progress", {}), ELSEWHERE: completed.elsewhere}
        found = self._join(self._own_share(sizes, sync_and_read))
        files = {name: file for name, file in found.items() if file}
        sealed = Manifest(step, world_size or self.ranks.size, 1, files, ranks, save_id, **facts)
        # Without a record it is nobody's, until it has been compared and adopted.
        sealed = self.owner.label(sealed) if sealed.record else replace(sealed, train_call=self.owner.stage)

        def write() -> None:
            self.owner.require_no_successor(self._manifests().values())
            manifest.write_manifest(checkpoint, sealed)

        self.by_leader(write)
        on_sealed()
        if self.is_leader:
            saving_mark(self.folder, step).unlink(missing_ok=True)
        return sealed

    def discard(self, step: int) -> None:
        """A save of this launch that will never be sealed."""

        def delete() -> None:
            self.owner.require_no_successor(self._manifests().values())
            shutil.rmtree(self.path(step), ignore_errors=True)
            saving_mark(self.folder, step).unlink(missing_ok=True)

        self.by_leader(delete)

    def adopt(self, step: int, record: dict[str, Any]) -> None:
        """Make a sealed checkpoint this run's, under these settings."""

        self.amend(step, lambda sealed: replace(self.owner.label(sealed), record=record))

    def amend(self, step: int, change: Callable[[Manifest], Manifest]) -> None:
        path = self.path(step)
        self.by_leader(lambda: manifest.write_manifest(path, change(manifest.read_manifest(path))))

    def damage(self, step: int, files: dict[str, Fingerprint]) -> str | None:
        sizes = {name: expected.size for name, expected in files.items()}
        blocks: list[int] = []

        def verify(name: str) -> str | None:
            return manifest.damage(self.path(step), name, files[name], blocks.append)

        found = self._join(self.at_length(lambda: self._own_share(sizes, verify), blocks.__len__).result())
        return next((found[name] for name in sorted(found) if found[name]), None)

    def prune(
        self, limit: int | None, keep: set[int], busy: int | None = None, extra: int = EXTRA_KEPT
    ) -> None:
        """`busy` is being read; it is spared for now, and no newer one goes in its place.

        Those that hostprep has added unasked have a limit of their own. Hidden ones go for any newer.
        """

        def delete() -> None:
            found = self._manifests()
            self.owner.require_no_successor(found.values())
            own = [step for step, sealed in found.items() if sealed is None or self.owner.owns(sealed)]
            finite = [step for step in own if (sealed := found[step]) and sealed.is_finite]
            added = [step for step in own if (sealed := found[step]) and sealed.is_extra]
            asked_for, spared = [step for step in own if step not in added], {*keep, *finite[-1:]}
            # The newest of the script's stays, even where its limit goes to the best one.
            surpluses = (
                surplus(asked_for, limit or len(own), {*spared, *asked_for[-1:]}),
                surplus(added, extra, spared),
            )
            for step in set().union(*surpluses) - {busy}:
                _delete(self.path(step))
            hidden = hidden_saves.place_of(self.folder, self.owner.stage)
            for step in (step for step in steps_in(hidden) if step < max(finite, default=0)):
                _delete(hidden / f"checkpoint-{step}")
                hidden_saves.remove_if_empty(hidden)

        self.by_leader(delete)

    def _manifests(self) -> dict[int, Manifest | None]:
        return {step: manifest.manifest_if_any(self.path(step)) for step in steps_in(self.folder)}

    def _complete(self, checkpoint: Path, sizes: dict[str, int]) -> small_files.Completed:
        parts = self.from_leaders([small_files.Part(self.sharers, sizes)])
        own = [part.ranks for part in parts].index(self.sharers)
        return self.by_leader(lambda: small_files.exchange(parts, own, checkpoint, self.links))

    def _find_sharers(self) -> list[int]:
        """The ranks that see this same folder, found by whose files show up in it."""
        for stale in self.folder.glob(f".hostprep-probe-{self.ranks.rank}-*"):
            stale.unlink(missing_ok=True)
        tokens = self.ranks.gather(uuid.uuid4().hex)
        probes = [self.folder / f".hostprep-probe-{rank}-{token}" for rank, token in enumerate(tokens)]
        (own := probes[self.ranks.rank]).touch()
        self.ranks.gather("written")
        seen = [rank for rank, probe in enumerate(probes) if probe.exists()]
        views = self.ranks.gather(seen)
        self._unseen = [probe for rank, probe in enumerate(probes) if rank not in seen]
        is_late = any(views[other] != view for view in views for other in view)
        if not is_late and self._unseen:
            is_late = any(self.ranks.gather(late_files.wait_for_any(self._unseen, self.folder)))
        if is_late or not self._unseen:
            own.unlink()
        else:  # each save looks for it once more
            atexit.register(own.unlink, missing_ok=True)
        if is_late:
            raise late_files.refusal(self.folder)
        return seen

    def _own_share(self, sizes: dict[str, int], work: Callable[[str], T]) -> dict[str, T]:
        largest_first = sorted(sizes, key=lambda name: (-sizes[name], name))
        mine = largest_first[self.sharers.index(self.ranks.rank) :: len(self.sharers)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            return dict(zip(mine, pool.map(work, mine)))

    def _join(self, part: dict[str, T]) -> dict[str, T]:
        parts = self.ranks.gather(part)
        return {name: value for rank in self.sharers for name, value in parts[rank].items()}
