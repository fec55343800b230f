"""Where a job is, from what each host says of it. The latest deployment has the last word."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from hostprep.errors import HostprepError
from hostprep.fleet.cluster import remembered_cluster
from hostprep.fleet.fleet import Fleet
from hostprep.node.probe.records import jobs, removed_jobs
from hostprep.protocol.job_spec import Replacement
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus, LastDeployment, Place, RemovedJob


@dataclass(frozen=True)
class HostRecord:
    """What one host says of a job that it has, or once had."""

    host: str
    hosts: list[str]
    rank: int | None
    deployed_by: str
    place: Place | None
    has_finished: bool
    status: JobStatus | None = None  # while it is installed
    spares: list[str] = field(default_factory=list)
    replacements: list[Replacement] = field(default_factory=list)
    assignment: int = 0

    @classmethod
    def of_installed(cls, host: str, job: JobStatus) -> "HostRecord":
        return cls._of(host, job, job["state"] == "finished", job)

    @classmethod
    def of_removed(cls, host: str, job: RemovedJob) -> "HostRecord":
        return cls._of(host, job, job["has_finished"], None)

    @classmethod
    def _of(
        cls, host: str, job: LastDeployment, has_finished: bool, status: JobStatus | None
    ) -> "HostRecord":
        """A saved snapshot may be older than most of these fields."""
        return cls(
            host=host,
            hosts=job["hosts"],
            rank=job.get("rank"),
            deployed_by=job.get("deployed_by", ""),
            place=job.get("place"),
            has_finished=has_finished,
            spares=job.get("spare_hosts", []),
            replacements=job.get("replacements", []),
            assignment=job.get("assignment", 0),
            status=status,
        )

    @property
    def is_active(self) -> bool:
        return self.status is not None and self.status["state"] in ACTIVE


class JobLocation:
    def __init__(self, records: Iterable[HostRecord], silent: Iterable[str] = ()) -> None:
        self.records = {record.host: record for record in records}
        self.silent = list(silent)
        self.hosts: list[str] = []  # in rank order
        self.deployed_by = ""
        self.spares: list[str] = []
        self.replacements: list[Replacement] = []
        if self.records:
            latest = _latest(list(self.records.values()))
            # By who holds each rank, since the inventory may have renamed a host.
            holders = {r.rank: r.host for r in self.records.values() if r.hosts == latest.hosts}
            self.hosts = [holders.get(rank, host) for rank, host in enumerate(latest.hosts)] or [latest.host]
            self.deployed_by, self.spares = latest.deployed_by, latest.spares
            renamed = dict(zip(latest.hosts, self.hosts, strict=False))
            self.replacements = [
                each | {"new": renamed.get(each["new"], each["new"])} for each in latest.replacements
            ]

    @classmethod
    def among(cls, statuses: Mapping[str, Mapping[str, JobStatus]], name: str) -> "JobLocation":
        return cls(
            HostRecord.of_installed(host, found[name]) for host, found in statuses.items() if name in found
        )

    @classmethod
    def seen_by(cls, fleet: Fleet, name: str) -> "JobLocation":
        records, silent = [], []
        for host in fleet.inventory.hosts:
            try:
                snapshot = fleet.snapshots[host]
                installed = snapshot.get(jobs, {})
            except (KeyError, HostprepError):
                silent.append(host)
                continue
            known_as = remembered_cluster(host, snapshot)[0] if fleet.connection.is_local else host
            if name in installed:
                records.append(HostRecord.of_installed(known_as, installed[name]))
                continue
            with suppress(KeyError, HostprepError):
                records.append(HostRecord.of_removed(known_as, snapshot[removed_jobs][name]))
        return cls(records, silent)

    @property
    def members(self) -> list[HostRecord]:
        """Of the hosts that it was last deployed to, in rank order."""
        return [self.records[host] for host in self.hosts if host in self.records]

    def is_current(self, host: str) -> bool:
        """Whether it has the job as it was last deployed."""
        record = self.records.get(host)
        has_it = record is not None and record.status is not None
        return has_it and (host in self.hosts or self.records[host].deployed_by == self.deployed_by)

    @property
    def leftovers(self) -> list[HostRecord]:
        """Copies that are still installed on hosts that a later deployment has dropped."""
        dropped = (record for record in self.records.values() if record.host not in self.hosts)
        return [record for record in dropped if record.status and record.deployed_by < self.deployed_by]

    @property
    def may_run_on(self) -> list[str]:
        """The silent hosts that no answer rules out."""
        return [host for host in self.silent if host in self.hosts or not self.records]


def _latest(records: list[HostRecord]) -> HostRecord:
    """A copy that is installed counts before a removed one, unless it has missed a replacement."""
    latest = max(records, key=_authority)
    installed = max((record for record in records if record.status), key=_authority, default=latest)
    return installed if all(each in installed.replacements for each in latest.replacements) else latest


def _authority(record: HostRecord) -> tuple[str, tuple[int, list[str]], bool, bool]:
    order = (record.assignment, record.hosts if record.assignment else [])
    return record.deployed_by, order, record.status is not None, record.rank is not None
