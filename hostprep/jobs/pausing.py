"""A job on several nodes is paused on all of them or on none, and resumes once the last is ready."""

from collections.abc import Mapping

from hostprep.node.probe.records import jobs
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.snapshot import Snapshot
from hostprep.provision.reports import HostReport
from hostprep.wording import some_of


def jobs_on(snapshot: Snapshot) -> dict[str, JobStatus]:
    return dict(snapshot.sections.get(jobs.name, {}).get("value", {}))


def to_pause(
    name: str, reports: Mapping[str, HostReport], snapshots: Mapping[str, Snapshot]
) -> dict[str, list[str]]:
    """The jobs that this host's plan pauses and that have other nodes too, with all their nodes."""
    paused = [change.name for change in reports[name].plan.changes if change.kind == "pause"]
    nodes = {job: jobs_on(snapshots[name])[job]["hosts"] for job in paused}
    return {job: hosts for job, hosts in nodes.items() if len(hosts) > 1}


def why_not_pause(name: str, reports: Mapping[str, HostReport], snapshots: Mapping[str, Snapshot]) -> str:
    for job, nodes in to_pause(name, reports, snapshots).items():
        if stuck := [node for node in nodes if node not in reports or _is_stuck(reports[node])]:
            return f"Job {job} also runs on {some_of(stuck)}, which cannot go ahead with this host."
    return ""


def _is_stuck(report: HostReport) -> bool:
    return bool(report.failure) or any(
        note.kind == "waiting" and note.topic == "driver" for note in report.notes
    )


def awaited_nodes(
    name: str, reports: Mapping[str, HostReport], snapshots: Mapping[str, Snapshot]
) -> list[str]:
    """The other nodes of this host's paused jobs, as long as they are being worked on."""
    paused = [job for job in jobs_on(snapshots[name]).values() if job["is_paused"]]
    others = {node for job in paused for node in job["hosts"] if node != name and node in reports}
    return sorted(node for node in others if reports[node].plan.awaited and not reports[node].failure)
