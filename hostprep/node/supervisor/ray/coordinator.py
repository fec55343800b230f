"""The actor that outlives the workers. It holds their table of members, and links them to the driver."""

from typing import Any

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.rendezvous import MemberState, MemberTable, View

_MOST_FALSE_STARTS = 5


class Coordinator:
    def __init__(self, secrets: dict[str, str]) -> None:
        # The secrets are here and not in the run's configuration, which Ray stores and shows.
        self._values: dict[str, Any] = {"secrets": secrets}
        self._tables: list[MemberTable] = []  # one for each group of workers that Ray has started
        self._must_stop = False
        self._false_starts = 0

    def get(self, name: str) -> Any:
        """`secrets`; from rank 0, the `plan` of the next launch and the job's `ending`."""
        return self._values.get(name)

    def put(self, name: str, value: object) -> None:
        self._values[name] = value

    def admit_group(self, size: int) -> int:
        """Ray Train would start new workers for ever, and `retries` does not count those lost in a wait."""
        self._false_starts += 1
        if self._false_starts > _MOST_FALSE_STARTS:
            why = Failure("unknown", "the workers keep failing before the launch; see above")
            self._values.setdefault("ending", ("failed", why))
        self._tables.append(MemberTable(size, Clock()))
        return len(self._tables) - 1

    def exchange(self, group: int, rank: int, member: MemberState) -> tuple[View, bool]:
        if member.stage == "launched":
            self._false_starts = 0
        return self._tables[group].exchange(rank, member), self._must_stop

    def request_stop(self) -> bool:
        """Whether there are ranks that may have something to save."""
        self._must_stop = True
        return bool(self._tables)
