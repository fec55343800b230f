"""Where a job is, from what each host says of it. The latest deployment has the last word."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from hostprep.errors import HostprepError
from hostprep.fleet.cluster import remembered_cluster
from hostprep.fleet.fleet import Fleet
from hostprep.node.probe.records import jobs, removed_jobs
from hostprep.protocol.job_spec import Replacement
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus, Place, RemovedJob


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

    @classmethod
    def of_installed(cls, host: str, job: JobStatus) -> "HostRecord":
        # A saved snapshot may be older than these fields.
        rank, deployed_by, place = job.get("rank"), job.get("deployed_by", ""), job.get("place")
        return cls(host, job["hosts"], rank, deployed_by, place, job["state"] == "finished", job)

    @classmethod
    def of_removed(cls, host: str, job: RemovedJob) -> "HostRecord":
        return cls(host, job["hosts"], job["rank"], job["deployed_by"], job["place"], job["has_finished"])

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
            latest = max(self.records.values(), key=_authority)
            # By who holds each rank, since the inventory may have renamed a host.
            holders = {r.rank: r.host for r in self.records.values() if r.hosts == latest.hosts}
            self.hosts = [holders.get(rank, host) for rank, host in enumerate(latest.hosts)] or [latest.host]
            self.deployed_by = latest.deployed_by
            if latest.status:
                self.spares = latest.status.get("spare_hosts", [])
                renamed = dict(zip(latest.hosts, self.hosts, strict=False))
                self.replacements = [
                    each | {"new": renamed.get(each["new"], each["new"])}
                    for each in latest.status.get("replacements", [])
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


def _authority(record: HostRecord) -> tuple[bool, str, tuple[int, list[str]], bool]:
    number = record.status.get("assignment", 0) if record.status else 0
    order = (number, record.hosts if number else [])
    return record.status is not None, record.deployed_by, order, record.rank is not None
