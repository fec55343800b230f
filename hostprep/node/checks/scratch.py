"""The scratch volume."""

from hostprep.errors import UnsupportedError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Verdict
from hostprep.node.probe.scratch import block_disks, scratch_volume
from hostprep.node.probe.storage import mounts
from hostprep.node.system.scratch import disk_text
from hostprep.protocol import paths
from hostprep.protocol.snapshot import NotReadError, Snapshot
from hostprep.wording import counted


def is_mounted(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """The scratch volume has all its disks, and is mounted."""
    try:
        state = snapshot[scratch_volume]
    except NotReadError:
        if mounts.name not in snapshot.sections:
            raise
        raise UnsupportedError("the release that saved this snapshot made no scratch volumes") from None
    record, point = state["record"], state["listed_at"]
    if record and not record["is_finished"]:
        remedy = f"`hostprep apply` finishes it. If it is no longer wanted, delete {paths.SCRATCH}."
        return Verdict("fail", "the scratch volume's format was cut short", [], remedy)
    if not (record and point):
        raise UnsupportedError("this host has no scratch volume")
    members, present = record["volume"]["disks"], [disk["identity"] for disk in snapshot[block_disks]]
    lost = [f"missing: {disk_text(disk)}" for disk in members if disk not in present]
    if state["is_broken"]:
        remedy = "Have the disk replaced. A RAID 0 keeps nothing without it, so jobs need their copies."
        return Verdict("fail", f"the RAID 0 of {point} has lost a disk", lost, remedy)
    if point in state["mounted_at"]:
        return Verdict("pass", f"{point} is mounted from {counted(len(members), 'disk')}")
    if state["is_present"]:
        return Verdict("fail", f"the scratch volume is not mounted at {point}", [], "hostprep apply")
    remedy = "`hostprep plan` says what is left of it. Blank disks take `hostprep apply --format`."
    return Verdict("fail", f"the scratch volume of {point} is gone", lost, remedy)
