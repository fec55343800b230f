"""A change to one thing on a node: the unit that plans, the journal and rollback all deal in."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

# What a kind reads and writes: any JSON value, with None for "absent".
State = Any

# The writer is called once for each stage that has changes, in this order. The playbook installs packages
# after "early", confirms access after "guarded", installs the GPU stack's packages before "stack", and waits
# for every host before "start".
Stage = Literal["early", "main", "guarded", "sources", "stack", "job", "start"]

# The state of a service that is up and not doing its job. Undo counts it as on.
IMPAIRED = "impaired"

# In Change.needs.
REBOOT = "a reboot"

# Services and mounts are switched off before their files go, and on after their files have come.
_ON = {"enablement": "enabled", "unit": "active", "firewall": "active", "mounted": "mounted"}


def key(kind: str, name: str) -> str:
    return f"{kind}:{name}"


def split_key(resource: str) -> tuple[str, str]:
    kind, _, name = resource.partition(":")
    return kind, name


@dataclass(frozen=True)
class Change:
    part: str  # who wants it: a topic, or "topic.part"
    kind: str
    name: str
    before: State
    after: State
    why: str
    stage: Stage = "main"
    reloads: list[str] = field(default_factory=list)
    needs: str = ""  # what else it takes to have effect, such as a new login
    unchecked: bool = False  # a package or user in the same plan decides the prior state
    release: bool = False  # afterwards hostprep no longer owns the thing
    details: dict[str, Any] = field(default_factory=dict)  # for the playbook, when a module does the work

    @property
    def key(self) -> str:
        return key(self.kind, self.name)

    @property
    def topic(self) -> str:
        return self.part.partition(".")[0]

    @property
    def is_workload(self) -> bool:
        """It belongs to something that runs on the host, and not to the host's preparation."""
        return self.topic == "job"

    @property
    def is_switch(self) -> bool:
        return self.kind in _ON

    @property
    def switches_on(self) -> bool:
        return self.is_switch and self.after == _ON[self.kind]


def in_safe_order(changes: Iterable[Change]) -> list[Change]:
    def rank(change: Change) -> tuple[int, int]:
        if change.is_switch:
            return (3 if change.switches_on else 0), 0
        if change.kind == "directory" and change.after is None:
            return 2, -len(change.name)
        return 1, 0

    return sorted(changes, key=rank)
