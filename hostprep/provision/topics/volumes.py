"""Keeps what belongs on a volume off the root disk while that volume is not mounted."""

from contextlib import suppress

from hostprep.node.probe.storage import boot_mounts, mount_points, mounts, real_path_in
from hostprep.node.probe.system import system
from hostprep.protocol.snapshot import NotReadError
from hostprep.provision.host import Host
from hostprep.provision.resources import EVERYTHING, Note
from hostprep.provision.topics.shared.place import is_in_place, is_under, shared_in


def missing_point(host: Host, path: str, even_by_hand: bool = False) -> str | None:
    """The mount point above `path` that lacks its volume. `even_by_hand` adds those that no boot mounts."""
    storage, shared = host.config.storage, shared_in(host.config)
    listed = [*storage.mounts, *host.snapshot[boot_mounts]]
    if even_by_hand:
        with suppress(NotReadError):  # a snapshot that an earlier release saved
            listed += host.snapshot[mount_points]
    # A container can mount nothing, and the plan says so.
    if storage.enabled and storage.scratch and not host.snapshot[system]["container"]:
        listed.append(storage.scratch.mount)
    missing = [point for point in listed if point not in host.snapshot[mounts]]
    if shared and not is_in_place(host):
        missing.append(shared.mount)
    paths = (path, real_path_in(host.snapshot, path))
    return next((point for point in missing if any(is_under(each, point) for each in paths)), None)


def absent_volume(host: Host, path: str) -> Note | None:
    """What is written under a mount point before its volume arrives fills the root disk, then vanishes."""
    if (point := missing_point(host, path)) is None:
        return None
    if point in host.config.storage.volumes:
        return Note("deferred", path, f"it is made once {point} is mounted", keeps=EVERYTHING)
    reason = f"it belongs on {point}, where nothing is mounted"
    return Note("error", path, reason, "Mount it, or choose another folder.", EVERYTHING)
