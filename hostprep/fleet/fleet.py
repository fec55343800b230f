"""The inventory's hosts for the length of one command: what was last seen of each, or why nothing was."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any, Protocol

from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.inventory import read_inventory
from hostprep.fleet.invocation import Invocation
from hostprep.fleet.transport.ansible import Ansible
from hostprep.fleet.transport.plan_folder import host_file, write_folder
from hostprep.protocol.snapshot import ProbeRequest, Snapshot


class Progress(Protocol):
    def working(self, host: str, activity: str) -> None: ...

    def idle(self) -> None: ...


class Fleet:
    def __init__(
        self, connection: Connection, settings: Settings, run: Invocation, progress: Progress
    ) -> None:
        self.connection = connection
        self.settings = settings
        self.run = run
        self.progress = progress
        self.ansible = Ansible(connection, run)
        self.inventory = read_inventory(self.ansible, settings)
        self.snapshots: dict[str, Snapshot] = {}
        self.failures: dict[str, HostFailure] = {}

    @property
    def selected(self) -> list[str]:
        return self.inventory.selected

    @property
    def with_peers(self) -> list[str]:
        """Hosts outside --limit are looked at too, never changed: peers come from the whole inventory."""
        peers = [name for name, target in self.inventory.hosts.items() if target.config.network.cluster]
        return list(dict.fromkeys(self.selected + (peers if set(peers) & set(self.selected) else [])))

    def ask(self, requests: Mapping[str, object], activity: str | None) -> dict[str, Any]:
        """One remote command for each host. Those that give no answer end up in `failures`."""
        if not requests:
            return {}
        folder = self.run.scratch / "ask"
        write_folder(folder, requests, {})
        failures = self.play("ask.yml", folder.name, requests, lambda *_: activity)
        replies = {name: host_file(folder, name).with_suffix(".json.reply") for name in requests}
        return {
            name: json.loads(reply.read_bytes()) for name, reply in replies.items() if name not in failures
        }

    def play(
        self, playbook: str, folder: str, hosts: Collection[str], activity: Callable[[str, str], str | None]
    ) -> dict[str, HostFailure]:
        def on_task(host: str, task: str) -> None:
            if text := activity(host, task):
                self.progress.working(host, text)

        try:
            failures = self.ansible.play(playbook, self.run.scratch / folder, hosts, on_task)
        finally:
            self.progress.idle()
        self.failures = failures | self.failures
        return failures

    def probe(self, names: Collection[str], request: Callable[[HostConfig], ProbeRequest]) -> None:
        hosts = self.inventory.hosts
        replies = self.ask(
            {name: {"action": "probe", **asdict(request(hosts[name].config))} for name in names}, "Looking"
        )
        self.snapshots |= {
            name: Snapshot(reply["sections"], reply["states"]) for name, reply in replies.items()
        }
