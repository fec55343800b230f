"""The shared folder is not taken from under a job, nor the NFS server from under other exports."""

from hostprep.errors import HostprepError
from hostprep.node.probe.records import jobs
from hostprep.node.probe.shared import nfs_use
from hostprep.node.probe.storage import space
from hostprep.node.system import nfs
from hostprep.protocol.changes import Change
from hostprep.provision.host import Host
from hostprep.provision.resources import Note, Plan
from hostprep.provision.topics.shared.place import is_under
from hostprep.wording import some_of


def _points_taken_by(change: Change) -> set[str]:
    if change.kind == "mounted" and change.after is None:
        return {change.name}
    if change.kind != "file" or not change.before:
        return set()
    before, after = ((state or {"content": ""})["content"] for state in (change.before, change.after))
    if change.name == nfs.EXPORTS:
        return nfs.exports_in(before).keys() - nfs.exports_in(after).keys()
    was, will = nfs.unit_in(change.name, before), nfs.unit_in(change.name, after)
    return {was.point} if was and was != will else set()


def spare_users_of_nfs(host: Host, plan: Plan) -> None:
    _spare_jobs(host, plan)
    stops = [c for c in plan.changes if c.name == nfs.SERVER and c.is_switch and not c.switches_on]
    use = host.snapshot[nfs_use] if stops else None
    if use and use["their_exports"]:
        plan.changes = [change for change in plan.changes if change not in stops]
        plan.forget += [change.key for change in stops]
        reason = f"it also exports {some_of(list(use['their_exports']), 3)}, and so stays on"
        plan.notes.append(Note("not_undone", nfs.SERVER, reason, topic="storage"))


def _spare_jobs(host: Host, plan: Plan) -> None:
    """A folder that has stopped answering is of no more use to them."""
    ours = [change for change in plan.changes if change.part.startswith("storage.shared.")]
    points = {point for change in ours for point in _points_taken_by(change)}
    if not points:
        return
    try:
        points -= {point for point, found in host.snapshot[space].items() if "error" in found}
        running = {
            name: job for name, job in host.snapshot.get(jobs, {}).items() if job["state"] == "running"
        }
    except HostprepError:
        return
    users = [
        name
        for name, job in running.items()
        for folders in [(job["output_dir"] or "", *job.get("folders", ()))]
        if any(is_under(folder, point) for folder in folders for point in points)
    ]
    if users:
        plan.changes = [change for change in plan.changes if change not in ours]
        plan.forget = [key for key in plan.forget if not _is_ours(host, key)]
        reason = f"job {some_of(users, 3)} saves there, and would lose it"
        remedy = "Stop the job, and repeat this."
        plan.notes.append(Note("waiting", some_of(sorted(points)), reason, remedy, topic="storage"))


def _is_ours(host: Host, key: str) -> bool:
    return key in host.owned and host.owned[key]["part"].startswith("storage.shared.")
