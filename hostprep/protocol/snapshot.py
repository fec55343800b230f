"""What the probe found on one host. Nothing in it is a guess: a reading is a value or says why not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from hostprep.errors import UnreadableError, UnsupportedError
from hostprep.protocol.changes import State, key, split_key

VERSION = 1

T = TypeVar("T")
Default = TypeVar("Default")

# {"value": ...}, {"unsupported": reason} or {"error": reason}
Reading = dict[str, Any]


class NotReadError(UnreadableError):
    """The snapshot does not speak of it."""


@dataclass(frozen=True)
class ProbeRequest:
    """What to read besides the fixed sections and whatever the ledger owns."""

    keys: list[str] = field(default_factory=list)
    journal: bool = False
    health: bool = False  # what only doctor needs

    def names(self, kind: str) -> list[str]:
        return [name for found, name in map(split_key, self.keys) if found == kind]


@dataclass(frozen=True)
class SnapshotSection(Generic[T]):
    name: str
    read: Callable[[Any, ProbeRequest], T]  # from the machine that is probed


def section(read: Callable[[Any, ProbeRequest], T]) -> SnapshotSection[T]:
    """Turns a reader into the key under which a snapshot holds its result."""
    return SnapshotSection(read.__name__, read)


@dataclass(frozen=True)
class Snapshot:
    sections: dict[str, Reading]
    states: dict[str, Reading]

    def __getitem__(self, wanted: SnapshotSection[T]) -> T:
        return cast(T, _value(self.sections.get(wanted.name), wanted.name))

    def get(self, wanted: SnapshotSection[T], default: Default) -> T | Default:
        """The section, or `default` on a host that cannot have it. An error is still raised."""
        try:
            return self[wanted]
        except UnsupportedError:
            return default

    def state(self, kind: str, name: str) -> State:
        # A listing of the whole kind also answers for what is not in it.
        return _value(self.states.get(key(kind, name)) or self.states.get(key(kind, "*")), name)

    def state_of(self, resource: str) -> State:
        return self.state(*split_key(resource))

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "sections": self.sections, "states": self.states}


def _value(reading: Reading | None, name: str) -> Any:
    if reading is None:
        raise NotReadError(f"{name} was not read", "Save the snapshot with this configuration.")
    if "unsupported" in reading:
        raise UnsupportedError(reading["unsupported"])
    if "error" in reading:
        raise UnreadableError(reading["error"], reading.get("remedy", ""))
    return reading["value"]
