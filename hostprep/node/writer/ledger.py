"""What hostprep owns on a node, and what each thing was before. It is how a removed setting is undone."""

from dataclasses import dataclass, field
from typing import TypedDict

from hostprep.node.system import store
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.changes import IMPAIRED, Change, Stage, State

VERSION = 1


class Owned(TypedDict):
    part: str
    original: State
    written: State
    stage: Stage
    reloads: list[str]


@dataclass
class Ledger:
    owned: dict[str, Owned] = field(default_factory=dict)
    pending_reloads: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, machine: Machine) -> "Ledger":
        return cls(**store.load(machine, paths.LEDGER, VERSION) or {})

    def save(self, machine: Machine) -> None:
        store.save(machine, paths.LEDGER, VERSION, vars(self))

    def expect(self, change: Change) -> None:
        """Record a change that is about to be made. A release waits until it has been."""
        self.queue_reloads(change.reloads)
        if not change.release:
            known = self.owned.get(change.key)
            found = "active" if change.is_switch and change.before == IMPAIRED else change.before
            original = known["original"] if known else found
            self.owned[change.key] = Owned(
                part=change.part,
                original=original,
                written=change.after,
                stage=change.stage,
                reloads=change.reloads,
            )

    def queue_reloads(self, reloads: list[str]) -> None:
        self.pending_reloads += [name for name in reloads if name not in self.pending_reloads]
