"""What a member of a job with spares waits for between its attempts."""

from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.turn import Turn
from hostprep.node.supervisor.waits import Waits

_OF_THE_MACHINE = ("gpu-lost", "gpu-memory-fault", "machine-down")
_OFFER_SECONDS = 60


class MemberWait:
    def __init__(self, host: MemberHost, store: StateStore, waits: Waits, turn: Turn) -> None:
        self._host, self._store, self._waits, self._turn = host, store, waits, turn

    def until_confirmed(self) -> None:
        """The folders may be a successor's, so nothing touches them before this."""

        def awaited() -> str | None:
            self._turn.think_again()
            return self._host.pool.awaited()

        if self._host.pool.awaited():
            self._waits.for_peers(awaited)
            self._store.enter("running")

    def offer_rank(self, failure: Failure, count: int) -> None:
        """After a fault of this machine that no check shows, if it has come again."""
        pool, clock = self._host.pool, self._host.clock
        if failure.cause in _OF_THE_MACHINE and count > 1 and not failure.origin and pool.ready_spares():
            pool.report("failures", f"it had failed {count} times in a row: {failure.reason}", patience=0)
            until = clock.monotonic() + _OFFER_SECONDS
            while pool.ready_spares() and clock.monotonic() < until:
                self._waits.idle()
            pool.report("failures", "")
