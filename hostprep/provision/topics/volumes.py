"""Keeps what belongs on a volume off the root disk while that volume is not mounted."""

from hostprep.node.probe.storage import boot_mounts, mounts, real_path_in
from hostprep.node.probe.system import system
from hostprep.provision.host import Host
from hostprep.provision.resources import EVERYTHING, Note


def absent_volume(host: Host, path: str) -> Note | None:
    """What is written under a mount point before its volume arrives fills the root disk, then vanishes."""
    storage, real_path = host.config.storage, real_path_in(host.snapshot, path)
    # A container can mount nothing, and the plan says so.
    coming = [] if host.snapshot[system]["container"] else storage.volumes
    for point in [*coming, *storage.mounts, *host.snapshot[boot_mounts]]:
        is_under = any(f"{each}/".startswith(f"{point}/") for each in (path, real_path))
        if is_under and point not in host.snapshot[mounts]:
            if point in coming:
                return Note("deferred", path, f"it is made once {point} is mounted", keeps=EVERYTHING)
            reason = f"it belongs on {point}, where nothing is mounted"
            return Note("error", path, reason, "Mount it, or choose another folder.", EVERYTHING)
    return None
