"""Which hosts have a job's ranks: assignment.json, which a host keeps once a spare has stepped in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TypedDict

from hostprep.protocol.formats import parse_record
from hostprep.protocol.job_spec import JobSpec, Replacement

VERSION = 1
FILE_NAME = "assignment.json"
SPARE = "spare"  # the cause of a host that waits for a rank
STARTING = "it is starting"  # the problem of a spare that has yet to be checked
UNAWARE = "it has yet to hear that it has lost its rank"
MOST_REPLACEMENTS = 100
_MOST_OFFENCES = 2


class SpareState(TypedDict):
    host: str
    problem: str  # empty while it is ready


class NodesState(TypedDict):
    """A spare's view of its job."""

    heard: list[str]  # the nodes that answer it
    checkpoint: str | None
    copied_step: int | None


@dataclass(frozen=True)
class Assignment:
    deployment: str
    number: int
    hosts: list[str]  # in rank order
    replacements: list[Replacement] = field(default_factory=list)  # those of earlier deployments too
    offences: dict[str, int] = field(default_factory=dict)  # how often a host has lost its rank in this one
    # Only on disk: former members that may still have ranks, as far as this host knows.
    unreleased: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, spec: JobSpec, stored: str | bytes | None, source: str = FILE_NAME) -> Assignment:
        found = parse_record(cls, stored, source, VERSION) if stored else None
        is_current = found is not None and found.fits(spec)
        return found if found and is_current else cls(spec.deployment, 0, spec.hosts, spec.replacements)

    @property
    def order(self) -> tuple[int, list[str]]:
        """The higher wins. Hosts that cannot reach each other may use one number twice."""
        return self.number, self.hosts

    def fits(self, spec: JobSpec) -> bool:
        is_whole = len(set(self.hosts)) == len(self.hosts) == len(spec.hosts)
        return self.deployment == spec.deployment and is_whole and set(self.hosts) <= set(spec.pool)

    def is_left_out(self, host: str) -> bool:
        return self.offences.get(host, 0) >= _MOST_OFFENCES

    def after(self, replacements: list[Replacement]) -> Assignment:
        successors = {each["old"]: each["new"] for each in replacements}
        return Assignment(
            self.deployment,
            self.number + 1,
            [successors.get(host, host) for host in self.hosts],
            [*self.replacements, *replacements][-MOST_REPLACEMENTS:],
            self.offences | {host: self.offences.get(host, 0) + 1 for host in successors},
        )

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"


def address_mark(mark: str, rank: int) -> str:
    return f"address-{rank}-{mark}"


def placed(spec: JobSpec, assignment: Assignment, addresses: Mapping[str, str] | None = None) -> JobSpec:
    """This host's description under that assignment. A spare's is that of a first node."""
    if not spec.template:
        return spec
    hosts, known = assignment.hosts, spec.addresses | dict(addresses or {})
    rank = hosts.index(spec.host) if spec.host in hosts else 0
    text = json.dumps(spec.template)
    for at, host in enumerate(hosts):
        text = text.replace(address_mark(spec.rank_mark, at), known.get(host, ""))
    filled = json.loads(text.replace(spec.rank_mark, str(rank)))
    return replace(
        spec,
        command=filled.get("command", spec.command),
        env=spec.env | filled["env"],
        files=spec.files | filled["files"],
        hosts=hosts,
        rank=rank,
        spares=[host for host in spec.pool if host not in hosts],
        addresses={host: known[host] for host in spec.pool if host in known},
        replacements=assignment.replacements,
    )


def in_words(replacement: Replacement) -> str:
    return f"{replacement['new']} took the rank of {replacement['old']}, since {replacement['reason']}"


def spares_left(spares: list[SpareState]) -> str:
    ready = sum(not each["problem"] for each in spares)
    return f"{ready or 'no'} spare{'' if ready == 1 else 's'} ready"
