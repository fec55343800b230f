"""One getter and one setter for each kind of thing serve the probe, apply and undo alike."""

from abc import ABC, abstractmethod

from hostprep.node.system.machine import Machine
from hostprep.protocol.changes import State


class Kind(ABC):
    """Something that can be observed. Ansible's modules change those that are not also Writable."""

    @abstractmethod
    def read(self, machine: Machine, name: str) -> State:
        """The present state. Raises UnsupportedError where this machine cannot have the thing."""

    def expand(self, machine: Machine, pattern: str) -> list[str]:
        """The names that a probe request stands for."""
        return [pattern]


class Writable(Kind):
    @abstractmethod
    def write(self, machine: Machine, name: str, state: State) -> None:
        """Set the state in one step, so that a crash leaves the old state or the new."""

    def path(self, name: str) -> str | None:
        """The file or folder that `write` replaces, if any."""
        return None


class NamedByPath(Writable):
    def path(self, name: str) -> str:
        return name
