"""What every way of reaching hosts offers."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hostprep.fleet.failures import HostFailure
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import REFRESH_SECONDS, WATCHED, PieceRequest, Request, sequel

_TICK_SECONDS = 0.1
# A reader that has stopped, as in a pager, holds the hosts back and fills no memory.
_MOST_UNREAD = 256

# Hears of a host that is being worked on, and of what is done there.
OnWork = Callable[[str, str], None]
# Takes a host's reply or its HostFailure, and whether more may come without another request.
Deliver = Callable[[str, Any, bool], None]


@dataclass
class Outcome:
    replies: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, HostFailure] = field(default_factory=dict)
    begun: set[str] = field(default_factory=set)  # of a put: the hosts whose lock was taken

    def add(self, host: str, result: Any, has_more: bool = False) -> None:
        (self.failures if isinstance(result, HostFailure) else self.replies)[host] = result


class Transport(ABC):
    @abstractmethod
    def run(self, requests: Mapping[str, Request], on_work: OnWork | None = None) -> Outcome:
        """Have each host answer its request, all at the same time."""

    @abstractmethod
    def put(self, plans: Mapping[str, HostPlan], uploads: Mapping[str, bytes], on_work: OnWork) -> Outcome:
        """Carry out each host's plan. `uploads` are the files that the plans name, by their SHA-256."""

    @abstractmethod
    def get(self, host: str, pieces: Sequence[tuple[PieceRequest, Path | None]]) -> Outcome:
        """Download each piece to its path, if it has one. The host's reply lists one for each."""

    def close(self) -> None:
        """End whatever a stream has left running."""
        return

    def follow(self, requests: Mapping[str, Request], deliver: Deliver) -> None:
        """Deliver each host's replies as they come. A transport that cannot keep a connection gives one."""
        outcome = self.run(requests)
        for host, result in (outcome.replies | outcome.failures).items():
            deliver(host, result, False)

    def stream(self, requests: Mapping[str, Request]) -> Generator[Outcome, None, None]:
        """One host's reply or failure at a time, or now and then nothing. No host waits for another.

        A request that can be watched is asked again after a failure, since the node may be rebooting.
        """
        is_over = threading.Event()
        try:
            yield from self._stream(requests, is_over)
        finally:
            is_over.set()

    def _stream(self, requests: Mapping[str, Request], is_over: threading.Event) -> Iterator[Outcome]:
        arrived = queue.Queue[tuple[str, Any, bool] | BaseException](_MOST_UNREAD)
        asked, due = dict(requests), dict.fromkeys(requests, 0.0)

        def deliver(delivered: tuple[str, Any, bool] | BaseException) -> None:
            while not is_over.is_set():
                with suppress(queue.Full):
                    return arrived.put(delivered, timeout=_TICK_SECONDS)
            return None

        def work(batch: Mapping[str, Request]) -> None:
            try:
                self.follow(batch, lambda *delivered: deliver(delivered))
            except BaseException as error:
                deliver(error)

        while asked:
            now = time.monotonic()
            # All together, since a playbook costs much the same for one host as for many.
            if due and min(due.values()) <= now:
                threading.Thread(target=work, args=[{host: asked[host] for host in due}], daemon=True).start()
                due = {}
            outcome = Outcome()
            try:
                delivered = arrived.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                yield outcome
                continue
            if isinstance(delivered, BaseException):
                raise delivered
            host, result, has_more = delivered
            if host not in asked:
                continue
            if isinstance(result, HostFailure):
                following = (
                    asked[host] if asked[host]["action"] in WATCHED and not result.refused_by else None
                )
            else:
                following = sequel(asked[host], result)
            if following:
                asked[host] = following
                due |= {} if has_more else {host: time.monotonic() + REFRESH_SECONDS}
            elif not has_more:
                del asked[host]
            outcome.add(host, result)
            yield outcome
