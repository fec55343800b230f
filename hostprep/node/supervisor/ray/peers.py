"""The other workers, as one of them hears of them through the referee."""

import time
from typing import Any, cast

import ray

from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.ray.referee import News
from hostprep.node.supervisor.signals import StopRequest
from hostprep.protocol.job_spec import JobSpec

_TICK_SECONDS = 0.1
_ASK_SECONDS = 1
# In which a rank that has lost another tells of its own error, or leaves its stacks.
_GRACE_SECONDS = 8


class Peers:
    def __init__(self, referee: Any, rank: int, spec: JobSpec) -> None:
        self.stop = StopRequest()
        self.news = News(False, {}, "")
        self._referee = referee
        self._rank = rank
        # The runtime carries a stop from the first rank to the others, at the end of a step.
        self._heeds_stop = rank == 0 or not spec.runtime
        self._patience = spec.deadlines.get("start")
        self._alone_since: float | None = None
        self._next_ask = 0.0
        self._troubled_since: float | None = None

    def call(self, method: str, *arguments: object) -> Any:
        return ray.get(getattr(self._referee, method).remote(*arguments))

    def listen(self) -> News:
        self.news = cast(News, self.call("news"))
        self._next_ask = time.monotonic() + _ASK_SECONDS
        self.stop.made = self._heeds_stop and self.news.must_stop
        return self.news

    def tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        if time.monotonic() >= self._next_ask:
            self.listen()

    def trouble(self, quiet_seconds: float) -> Failure | None:
        if self.news.hang:
            return Failure("hang", self.news.hang)
        gone = [rank for rank, failure in self.news.endings.items() if failure or self.news.must_stop]
        if not gone:
            return self._lingering() if 0 in self.news.endings else None
        self._troubled_since = self._troubled_since or time.monotonic()
        is_late = time.monotonic() - self._troubled_since > _GRACE_SECONDS
        return Failure("peer", f"rank {gone[0]} has ended") if is_late and not self.stop.made else None

    def _lingering(self) -> Failure | None:
        self._alone_since = self._alone_since or time.monotonic()
        if self._patience and time.monotonic() - self._alone_since > self._patience:
            return Failure.of(
                "hang", f"it hung for {self._patience} s after rank 0 had ended (deadlines.start)"
            )
        return None

    def announce_hang(self, reason: str) -> None:
        self.call("tell_hang", f"on rank {self._rank}, {reason}")

    def let_peers_dump_stacks(self) -> None:
        time.sleep(_GRACE_SECONDS)
