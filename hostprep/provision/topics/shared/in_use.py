"""The shared folder is not taken from under a job, nor the NFS server from under other exports."""

from contextlib import suppress

from hostprep.errors import HostprepError
from hostprep.node.probe.network import addresses
from hostprep.node.probe.records import jobs
from hostprep.node.probe.shared import nfs_use
from hostprep.node.probe.storage import mounts, space
from hostprep.node.system import nfs
from hostprep.protocol.changes import Change
from hostprep.protocol.snapshot import Snapshot
from hostprep.provision.host import Host
from hostprep.provision.resources import Note, Plan
from hostprep.provision.topics.shared.place import is_under, unit_file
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
    _spare_other_mounts(host, plan)
    _spare_jobs(host, plan)
    stops = [c for c in plan.changes if c.name == nfs.SERVER and c.is_switch and not c.switches_on]
    use = host.snapshot[nfs_use] if stops else None
    if use and use["their_exports"]:
        plan.changes = [change for change in plan.changes if change not in stops]
        plan.forget += [change.key for change in stops]
        reason = f"it also exports {some_of(list(use['their_exports']), 3)}, and so stays on"
        plan.notes.append(Note("not_undone", nfs.SERVER, reason, topic="storage"))


def _spare_jobs(host: Host, plan: Plan) -> None:
    """This host's, and those of the hosts that it serves."""
    ours = [change for change in plan.changes if change.part.startswith("storage.shared.")]
    points = {point for change in ours for point in _points_taken_by(change)}
    if not points:
        return
    users = _jobs_in(host.snapshot, points)
    for snapshot in host.overview.snapshots.values():
        users += _jobs_in(snapshot, _mounted_from(host, snapshot, points))
    if users:
        plan.changes = [change for change in plan.changes if change not in ours]
        plan.forget = [key for key in plan.forget if not _is_ours(host, key)]
        reason = f"job {some_of(sorted(set(users)), 3)} saves there, and would lose it"
        remedy = "Stop the job, and repeat this."
        plan.notes.append(Note("waiting", some_of(sorted(points)), reason, remedy, topic="storage"))


def _mounted_from(server: Host, client: Snapshot, points: set[str]) -> set[str]:
    with suppress(HostprepError):
        own = {each["address"].partition("/")[0] for each in server.snapshot[addresses]}
        return {
            at for at in points & client[mounts].keys() if nfs.host_of(client[mounts][at]["source"]) in own
        }
    return set()


def _jobs_in(snapshot: Snapshot, points: set[str]) -> list[str]:
    """A folder that has stopped answering is of no more use to them."""
    with suppress(HostprepError):
        points = points - {point for point, found in snapshot[space].items() if "error" in found}
        return [
            name
            for name, job in snapshot.get(jobs, {}).items()
            for folders in [(job["output_dir"] or "", *job.get("folders", ()))]
            if job["state"] == "running" and any(is_under(at, point) for at in folders for point in points)
        ]
    return []


def _spare_other_mounts(host: Host, plan: Plan) -> None:
    """Once someone has deleted hostprep's unit, what is mounted there is theirs."""
    for change in [c for c in plan.changes if c.kind == "mounted" and c.after is None]:
        with suppress(HostprepError):
            if host.snapshot.state("file", unit_file(change.name)) is None:
                plan.changes.remove(change)
                plan.forget.append(change.key)


def _is_ours(host: Host, key: str) -> bool:
    return key in host.owned and host.owned[key]["part"].startswith("storage.shared.")
