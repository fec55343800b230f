"""A rollback leaves jobs as they are, and able to save."""

from hostprep.node.probe.records import jobs
from hostprep.protocol.changes import Change
from hostprep.provision.host import Host
from hostprep.provision.resources import Note, Plan
from hostprep.wording import some_of


def spare_jobs(host: Host, plan: Plan, undone: list[Change]) -> None:
    if names := dict.fromkeys(change.part.removeprefix("job.") for change in undone if change.is_workload):
        plan.notes.append(
            Note("not_undone", "jobs", ", ".join(names), "`hostprep job remove` takes a job away.")
        )
    unfinished = [name for name, job in host.snapshot.get(jobs, {}).items() if job["state"] != "finished"]
    if not unfinished:
        return
    for change in [c for c in plan.changes if c.topic == "training" and c.kind == "directory" and c.after]:
        plan.changes.remove(change)
        reason = f"job {some_of(unfinished)} could not save if it went back to {change.after['owner']}"
        plan.notes.append(Note("not_undone", change.name, reason, topic="training"))
    if any(change.topic in ("training", "network") for change in plan.changes):
        reason = "it loses the environment and settings that are rolled back"
        plan.notes.append(Note("warning", f"job {some_of(unfinished)}", reason, topic="job"))
