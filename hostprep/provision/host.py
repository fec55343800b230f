"""Everything that a topic may consult about one host."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hostprep.config.schema import HostConfig
from hostprep.errors import UnreadableError
from hostprep.fleet.cluster import Cluster, find_cluster, remembered_cluster
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.overview import Overview
from hostprep.node.probe.conflicts import Conflict, conflicts
from hostprep.node.probe.hardware import cpus, pci_gpus
from hostprep.node.probe.records import applied, ledger
from hostprep.node.probe.ssh import login
from hostprep.node.probe.system import accounts
from hostprep.node.writer.ledger import Owned
from hostprep.protocol.changes import State, key, split_key
from hostprep.protocol.snapshot import Snapshot
from hostprep.provision.resources import Item, Note, running

_MOST_CONTROLLERS = 8


@dataclass(frozen=True)
class Intent:
    """What the command line allows."""

    run: str = ""
    reboot: bool = False
    pause_jobs: bool = False
    format: bool = False
    confirmed_volumes: list[State] | None = None  # once the plan has been shown, no others are formatted


@dataclass(frozen=True)
class Host:
    name: str
    config: HostConfig
    snapshot: Snapshot
    cluster: Cluster
    is_local: bool = False  # hostprep runs on it, so only a person can make a new login
    uses_password: bool = False  # Ansible was given an SSH password for it
    only_looking: bool = False  # doctor, whose address is not a controller's
    intent: Intent = field(default_factory=Intent)
    awaits: str = ""  # what has to come before a workload can start
    cannot_pause: str = ""  # why running work cannot be paused here, although the command line allows it
    overview: Overview = field(default_factory=Overview)

    @property
    def has_peers(self) -> bool:
        return self.name in self.cluster.members

    @property
    def is_server(self) -> bool:
        if self.config.profile != "auto":
            return self.config.profile == "server"
        if self.has_peers or self.snapshot[cpus]["numa_nodes"] > 1:
            return True
        # By vendor: the graphics in a Ryzen does not make a workstation with one RTX a server.
        try:
            vendors = [gpu["vendor"] for gpu in self.snapshot[pci_gpus]]
        except UnreadableError:
            return False
        return len(vendors) > len(set(vendors))

    @property
    def controllers(self) -> list[str]:
        """Earlier ones stay, so that two operators do not keep replacing each other."""
        last, now = self.snapshot[applied], self.snapshot[login]
        known = list(last["controllers"]) if last else []
        if now and not self.only_looking and now["client"] not in known:
            known.append(now["client"])
        return known[-_MOST_CONTROLLERS:]

    @property
    def owned(self) -> dict[str, Owned]:
        """Empty for someone who may not read the ledger; the planner reports that."""
        try:
            return self.snapshot[ledger]["owned"]
        except UnreadableError:
            return {}

    def has(self, package: str) -> bool:
        return self.snapshot.state("package", package) is not None

    def without_ours(self, kind: str, name: str) -> State:
        """The host's own state: what hostprep found, unless someone has set it since."""
        now, owned = self.snapshot.state(kind, name), self.owned.get(key(kind, name))
        return owned["original"] if owned and owned["written"] == now else now

    def group_of(self, user: str) -> str:
        account = self.snapshot[accounts].get(user)
        return account["group"] if account else user

    def matching(self, kind: str, accept: Callable[[str], object]) -> list[str]:
        """The names that the probe found for a pattern."""
        return [
            name for found, name in map(split_key, self.snapshot.states) if found == kind and accept(name)
        ]

    def conflict(self, setting: str, value: str, our_file: str | None = None) -> Conflict | None:
        """Whoever has the last word on `setting`, if that is not `value`."""
        ours = (our_file or "").rpartition("/")[2]
        later = [r for r in self.snapshot[conflicts] if r["setting"] == setting and (r["file"] or "~") > ours]
        return later[-1] if later and later[-1]["value"] != value else None


def hosts_of(fleet: Fleet, only_looking: bool = False) -> dict[str, Host]:
    """The selected hosts that have answered."""
    configs = {name: listed.config for name, listed in fleet.inventory.hosts.items()}
    cluster = find_cluster(configs, fleet.snapshots)
    overview = Overview()
    if not fleet.connection.is_local:
        chosen = {name for name in fleet.selected if name not in fleet.failures}
        overview = Overview(configs, dict(fleet.snapshots), chosen)
    hosts = {}
    for name in filter(fleet.snapshots.__contains__, fleet.selected):
        listed, snapshot = fleet.inventory.hosts[name], fleet.snapshots[name]
        known_as, peers = remembered_cluster(name, snapshot) if fleet.connection.is_local else (name, cluster)
        hosts[name] = Host(
            known_as,
            listed.config,
            snapshot,
            peers,
            listed.is_local,
            listed.uses_password,
            only_looking,
            overview=overview,
        )
    return hosts


@dataclass(frozen=True)
class Part:
    """A piece of a topic that succeeds or fails on its own. Its name is stored in ledgers."""

    name: str
    enabled: Callable[[HostConfig], bool]
    reads: Callable[[HostConfig], Iterable[str]]  # what the probe must look at, known from configuration
    wants: Callable[[Host], Iterable[Item]]
    stays_when_off: bool = False  # its packages stay anyway, and would break without the rest
    # Handed in by whoever runs work on the host, who also removes it. It is no occasion to finish other runs.
    is_workload: bool = False
    is_default: bool = False  # any other part that wants the same resource outranks it
    subject: str = ""  # what a note about the whole part calls it, if not its own name

    @property
    def topic(self) -> str:
        return self.name.partition(".")[0]


def overridden(subject: str, conflict: Conflict, keeps: Iterable[str] = ()) -> Note:
    sets = f"sets it to {conflict['value']}" if conflict["value"] else "manages it"
    remedy = "Change it there, or set it to null in hostprep.yaml to accept that."
    return Note("overridden", subject, f"{conflict['source']} {sets}", remedy, tuple(keeps))


def service(host: Host, unit: str, why: str, **options: Any) -> Iterator[Item]:
    if host.snapshot.state("enablement", unit) == "masked":
        yield Note("overridden", unit, "it has been masked", f"Run `systemctl unmask {unit}` to allow it.")
    else:
        yield from running(unit, why, **options)
