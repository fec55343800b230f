"""The inventory's hosts for the length of one command: what was last seen of each, or why nothing was."""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.inventory import Inventory
from hostprep.fleet.invocation import Invocation
from hostprep.fleet.transport.base import Outcome, Transport
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import Request
from hostprep.protocol.snapshot import ProbeRequest, Snapshot


class ProgressDisplay(Protocol):
    def working(self, host: str, activity: str, is_brief: bool = False) -> None: ...
    def close(self) -> None: ...


@dataclass
class Fleet:
    connection: Connection
    settings: Settings
    invocation: Invocation
    inventory: Inventory
    transport: Transport
    progress: ProgressDisplay
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    failures: dict[str, HostFailure] = field(default_factory=dict)

    @property
    def selected(self) -> list[str]:
        return self.inventory.selected

    @property
    def with_peers(self) -> list[str]:
        """Hosts outside --limit are looked at too, never changed: peers come from the whole inventory."""
        peers = [name for name, target in self.inventory.hosts.items() if target.config.network.cluster]
        return list(dict.fromkeys(self.selected + (peers if set(peers) & set(self.selected) else [])))

    def ask(
        self, requests: Mapping[str, Request], activity: str | None, is_brief: bool = False
    ) -> dict[str, Any]:
        """One remote command for each host. Those that give no answer end up in `failures`."""

        def on_work(host: str, _: str) -> None:
            if activity:
                self.progress.working(host, activity, is_brief)

        with closing(self.progress):
            return self.note(self.transport.run(requests, on_work)).replies if requests else {}

    def look(self, requests: Mapping[str, Request]) -> dict[str, Any]:
        return self.ask(requests, "Looking", is_brief=True)

    def probe(self, names: Collection[str], request: Callable[[HostConfig], ProbeRequest]) -> None:
        hosts = self.inventory.hosts
        replies = self.look(
            {name: {"action": "probe", "arguments": asdict(request(hosts[name].config))} for name in names}
        )
        self.snapshots |= {
            name: Snapshot(reply["sections"], reply["states"]) for name, reply in replies.items()
        }

    def carry_out(self, plans: Mapping[str, HostPlan], uploads: Mapping[str, bytes]) -> set[str]:
        """Returns the hosts that got past the lock. Any change on the others is somebody else's doing."""
        self.invocation.will_change_hosts()
        with closing(self.progress):
            return self.note(self.transport.put(plans, uploads, self.progress.working)).begun

    def update(self, outcome: Outcome) -> None:
        """For a stream, in which a host's latest word stands."""
        still = {host: failure for host, failure in self.failures.items() if host not in outcome.replies}
        self.failures = still | outcome.failures

    def note(self, outcome: Outcome) -> Outcome:
        """A host's first failure stands."""
        self.failures = outcome.failures | self.failures
        return outcome
