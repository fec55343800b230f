"""What every way of reaching hosts offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep
from typing import Any

from hostprep.fleet.failures import HostFailure
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import LogRequest, PieceRequest, Request

_POLL_SECONDS = 2

# Hears of a host that is being worked on, and of what is done there.
OnWork = Callable[[str, str], None]


@dataclass
class Outcome:
    replies: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, HostFailure] = field(default_factory=dict)
    begun: set[str] = field(default_factory=set)  # of a put: the hosts whose lock was taken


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

    def stream(self, requests: Mapping[str, LogRequest]) -> Iterator[Outcome]:
        """The replies, and then whatever is new, for as long as any of the hosts has the job."""
        while requests:
            yield (outcome := self.run(requests))
            # A node that is rebooting is asked again.
            again = {host: requests[host] for host in outcome.failures}
            for host, reply in outcome.replies.items():
                for log in reply.values():
                    again[host] = {**requests[host], "cursor": log["cursor"]}
            requests = again
            sleep(_POLL_SECONDS)
