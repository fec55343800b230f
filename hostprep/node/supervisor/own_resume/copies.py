"""The snapshots' copies. Nodes that share no folder each have a part, named after the node."""

import re
from pathlib import Path

from hostprep.node.supervisor.own_resume.store import BORROWED, Store
from hostprep.protocol.manifest import Manifest
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints.copies import Copies, Parts
from hostprep.runtime.checkpoints.folder import Owner

_LEAST_KEPT = 2


class StoreCopies:
    def __init__(self, config: RuntimeConfig, store: Store, env: dict[str, str]) -> None:
        self._job, self._store = config.job, store
        self._checkpoints = store.checkpoints()
        self._copies = Copies(config, self._checkpoints, named_after=store.pattern.base, env=env)
        self.where = self._copies.where
        self.parts: Parts = {}

    def look(self) -> None:
        found = self._copies.all_parts().items()
        self.parts = {name: part for name, part in found if "paths" in (part.progress or {})}

    def has_own_part(self, run_id: str) -> bool:
        self.look()
        return any(_node_of(at) == self._job.rank and it.run_id == run_id for at, it in self.parts.items())

    def restorable(self) -> dict[int, Parts]:
        """A node that has never saved anything loads what the first one has."""
        rank, nodes = self._job.rank, {_node_of(name) for name in self.parts}
        is_complete_alone = rank in nodes and max(node or 0 for node in nodes) < len(self._job.hosts)
        found: dict[int, Parts] = {}
        for name, part in sorted(self.parts.items(), key=lambda item: _node_of(item[0]) != rank):
            if _node_of(name) in (None, rank if rank in nodes else 0) and part.step not in found:
                others = {} if is_complete_alone else self.parts
                found[part.step] = {name: part} | {
                    at: it for at, it in others.items() if it.save_id == part.save_id
                }
        return found

    def restore(self, step: int) -> str | None:
        return self._copies.restore(step, self.restorable()[step])

    def set_aside(self, unwanted: list[str]) -> None:
        """Each node moves its own parts, and the first also those of nodes that have left."""
        own = (self._job.rank,) if self._job.rank else (None, 0, *range(len(self._job.hosts), 1024))
        self._copies.set_aside([name for name in unwanted if _node_of(name) in own])
        self.parts = {name: part for name, part in self.parts.items() if name not in unwanted}

    def upload(self, sealed: Manifest, is_shared: bool) -> None:
        self._copies.place.require_apart_from(self._store.folder)
        self._copies.ending = "" if is_shared else f".node-{self._job.rank}"
        self._checkpoints.owner = Owner(run_id=sealed.run_id)
        # A node that saves nothing has restored another's part, which is there already.
        if is_shared or (self._is_own(sealed) and not self._was_there_before(sealed)):
            self._copies.upload(sealed.step)
        if not is_shared:
            self.look()
        in_order = sorted(self.parts.items(), key=lambda item: item[1].step)
        newest = {
            _node_of(name): part.step
            for name, part in in_order
            if (_node_of(name) or 0) < len(self._job.hosts)
        }
        if sealed.is_finite:
            everywhere = sealed.step if is_shared else min(newest.values(), default=0)
            self._copies.prune(self._job.keep or _LEAST_KEPT, everywhere)

    def _was_there_before(self, sealed: Manifest) -> bool:
        """Before it got the first node's files, which need no second copy."""
        if BORROWED not in (sealed.progress or {}):
            return False
        self.look()
        own = (part for name, part in self.parts.items() if _node_of(name) == self._job.rank)
        return any(part.save_id == sealed.save_id for part in own)

    def _is_own(self, sealed: Manifest) -> bool:
        return (sealed.progress or {}).get("node") == self._job.rank


def _node_of(name: str) -> int | None:
    found = re.search(r"\.node-(\d+)$", Path(name).name)
    return int(found[1]) if found else None
