"""The scratch volume. Nothing here unmounts or erases it."""

import uuid
from collections.abc import Iterator

from hostprep.config.schema import HostConfig
from hostprep.config.storage import Scratch
from hostprep.errors import UnsupportedError
from hostprep.node.probe.scratch import block_disks, scratch_points, scratch_volume
from hostprep.node.probe.storage import mounts
from hostprep.node.probe.system import system
from hostprep.node.system import fstab, scratch
from hostprep.node.system.block_devices import BlockDisk, Identity, has_signature, has_unknown_bytes, obstacle
from hostprep.node.system.scratch import Volume
from hostprep.protocol import paths
from hostprep.protocol.changes import key
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import EVERYTHING, CannotError, Item, Note, Resource, keys, package
from hostprep.provision.topics.mount_points import require_vacant
from hostprep.provision.topics.scratch_disks import choose, is_listed, named, not_added, require_read
from hostprep.wording import size_text

NAME = "scratch"
_TOOLS = {"xfs": "xfsprogs", "ext4": "e2fsprogs"}
# mkfs.xfs refuses less than 300 MiB, and RAID takes a little.
_SMALLEST_XFS = 310 * 2**20


def _reads(config: HostConfig) -> list[str]:
    wanted = config.storage.scratch
    assert wanted
    at_point = [key(kind, wanted.mount) for kind in ("fstab_entry", "mounted", "scratch_point")]
    packages = keys("package", "mdadm", *_TOOLS.values())
    return [key("volume", NAME), *at_point, *keys("disk", *wanted.disks), *packages]


def _wants(host: Host) -> Iterator[Item]:
    wanted = host.config.storage.scratch
    assert wanted
    if host.snapshot[system]["container"]:
        raise UnsupportedError("a container cannot format or mount its host's disks")
    if other := _other_volume(host, wanted.mount):
        yield other
        return
    _require_vacant(host, wanted.mount)
    state = host.snapshot[scratch_volume]
    record = state["record"]
    if state["is_broken"]:
        raise CannotError("its RAID 0 has lost a disk", "`hostprep doctor` names it.")
    if record and record["is_finished"] and state["is_present"]:
        yield from _volume(host, wanted, record["volume"], "the empty disks, as one volume")
        yield from not_added(host, wanted, record["volume"])
    elif record and (members := _members(host, record["volume"], record["is_finished"])):
        yield from _continued(host, wanted, record, members)
    else:
        yield from _new(host, wanted, record["volume"] if record else None)
    yield from _unused_by_training(host, wanted.mount)


def _other_volume(host: Host, point: str) -> Note | None:
    """A file system of someone else's at the point stands for the scratch volume."""
    state, mount = host.snapshot[scratch_volume], host.snapshot[mounts].get(point)
    line = host.snapshot.state("fstab_entry", point)
    if mount and point not in state["mounted_at"] and state["listed_at"] == point:
        gone = "" if state["is_present"] else ", which is gone"
        reason = f"{mount['source']} is mounted there, but /etc/fstab gives it to the scratch volume{gone}"
        return Note("error", point, reason, "Unmount that, or delete the line with x-hostprep.", EVERYTHING)
    if mount and point not in state["mounted_at"]:
        reason = f"{mount['source']} is already mounted there, so no disk is formatted"
        remedy = "For a volume of the empty disks beside it, choose another storage.scratch.mount."
        return Note("held", point, reason, remedy, EVERYTHING)
    if line and not mount and state["listed_at"] != point:
        reason = f"/etc/fstab gives it to {line.split()[0]}, which is not mounted"
        remedy = "Mount that, delete its line, or choose another storage.scratch.mount."
        return Note("error", point, reason, remedy, EVERYTHING)
    return None


def _require_vacant(host: Host, point: str) -> None:
    if (listed := host.snapshot[scratch_volume]["listed_at"]) not in (None, point):
        raise CannotError(
            f"it is at {listed}, and hostprep does not move it from under its users",
            f"Set storage.scratch.mount back, or unmount {listed} and delete its line in /etc/fstab.",
        )
    if point in host.snapshot[mounts]:
        return
    found = host.snapshot[scratch_points][point]
    require_vacant(point, found["real_path"], found["data"])


def _members(host: Host, volume: Volume, is_finished: bool) -> list[BlockDisk]:
    """Its disks, if it can still be had from them; none if nothing of it is left."""
    own = scratch.uuid_on_disks(volume)
    disks = [disk for disk in host.snapshot[block_disks] if disk["identity"] in volume["disks"]]
    marked = [disk for disk in disks if has_signature(disk, own)]
    usable = [disk for disk in (marked if is_finished else disks) if not obstacle(disk, own)]
    if len(usable) == len(volume["disks"]):
        return usable
    require_read(disks)
    if not marked:
        return []
    if busy := [disk for disk in marked if disk not in usable]:
        raise CannotError(f"its disk {named(busy[0])} is not free: {obstacle(busy[0], own)}", "End that use.")
    lost = [each for each in volume["disks"] if each not in [disk["identity"] for disk in usable]]
    devices = " ".join(f"/dev/{disk['name']}" for disk in marked)
    raise CannotError(
        f"its RAID 0 has lost {'; '.join(map(scratch.disk_text, lost))}",
        "Have that disk put back. To give up the data instead, stop the array with `mdadm --stop`, "
        f"run `sudo wipefs --all {devices}` there, list the disks in storage.scratch.disks, "
        "and apply with --format.",
    )


def _continued(host: Host, wanted: Scratch, record: scratch.Record, disks: list[BlockDisk]) -> Iterator[Item]:
    volume = record["volume"]
    if record["is_finished"]:
        yield from _volume(host, wanted, volume, "its disks are there, and only have to be started")
        return
    volume = _to_make(volume["uuid"], wanted, volume["disks"], disks)
    if withdrawn := [d for d in disks if wanted.disks and not is_listed(d, wanted)]:
        raise CannotError(
            f"its unfinished format takes {named(withdrawn[0])}, which storage.scratch.disks does not list",
            f"List it, or delete {paths.SCRATCH} there to give that format up.",
        )
    # The earlier --format does not cover bytes that someone may have written since.
    if "overwrites" not in volume or _is_allowed(host, volume):
        yield from _volume(host, wanted, volume, "finishes the format that an earlier run began", disks)
    else:
        yield _needs_flag(host, wanted, "its format was cut short, and goes on with", disks)


def _new(host: Host, wanted: Scratch, earlier: Volume | None) -> Iterator[Item]:
    disks, notes = choose(host, wanted)
    yield from notes
    if not disks:
        require_read(host.snapshot[block_disks])
        remedy = (
            "Name disks in storage.scratch.disks, or set `hostprep_storage: {scratch: false}` for this host."
        )
        gone = "its volume is gone, and " if earlier else ""
        yield Note("error", wanted.mount, f"{gone}this host has no empty NVMe disk", remedy, EVERYTHING)
        return
    identities = [disk["identity"] for disk in disks]
    if wanted.filesystem == "xfs" and (size := sum(each["size"] for each in identities)) < _SMALLEST_XFS:
        raise CannotError(
            f"{size_text(size)} is too small for XFS", "Set storage.scratch.filesystem to ext4."
        )
    # The same in every plan of one format, and another for the next.
    seed = [host.snapshot[system]["machine_id"], earlier and earlier["uuid"], identities]
    new_uuid = str(uuid.uuid5(uuid.NAMESPACE_OID, repr(seed)))
    volume = _to_make(new_uuid, wanted, identities, disks)
    if _is_allowed(host, volume):
        yield from _volume(host, wanted, volume, "formatting cannot be undone", disks)
    else:
        gone = "its volume is gone with all that it held, and " if _was_finished(host) else ""
        yield _needs_flag(host, wanted, f"{gone}a new {wanted.filesystem} volume would take", disks)


def _to_make(its_uuid: str, wanted: Scratch, identities: list[Identity], disks: list[BlockDisk]) -> Volume:
    volume = Volume(uuid=its_uuid, filesystem=wanted.filesystem, disks=identities)
    own = scratch.uuid_on_disks(volume)
    if overwrites := [disk["identity"]["id"] for disk in disks if has_unknown_bytes(disk, own)]:
        volume["overwrites"] = overwrites
    return volume


def _is_allowed(host: Host, volume: Volume) -> bool:
    confirmed = host.intent.confirmed_volumes
    return host.intent.format and (confirmed is None or volume in confirmed)


def _was_finished(host: Host) -> bool:
    record = host.snapshot[scratch_volume]["record"]
    return record is not None and record["is_finished"]


def _needs_flag(host: Host, wanted: Scratch, reason: str, disks: list[BlockDisk]) -> Note:
    remedy = "`hostprep apply --format` formats them, which cannot be undone."
    if host.intent.format:
        remedy = f"This run's plan listed other disks than these. A further {remedy}"
    return Note("waiting", wanted.mount, f"{reason} {', '.join(map(named, disks))}", remedy, EVERYTHING)


def _volume(
    host: Host, wanted: Scratch, volume: Volume, why: str, to_format: list[BlockDisk] | None = None
) -> Iterator[Item]:
    yield package(_TOOLS[volume["filesystem"]], "for the scratch volume")
    if scratch.is_array(volume):
        yield package("mdadm", "for the scratch volume")
    yield Resource("volume", NAME, volume, why, details={"formats": list(map(named, to_format or ()))})
    needed = ["noatime", "nofail", scratch.MARK]
    source, line = f"UUID={volume['uuid']}", host.snapshot.state("fstab_entry", wanted.mount)
    fields = (line or "").split()
    # Options that someone has added stay.
    if not (fields[:1] == [source] and set(needed) <= set("".join(fields[3:4]).split(","))):
        line = fstab.line(source, wanted.mount, volume["filesystem"], needed)
    why = "mounted by its UUID; the boot goes on without it"
    yield Resource("fstab_entry", wanted.mount, line, why, reloads=("systemd",))
    yield Resource("mounted", wanted.mount, "mounted", why)


def _unused_by_training(host: Host, point: str) -> Iterator[Note]:
    training = host.config.training
    folders = (training.datasets, training.runs, training.huggingface)
    if training.enabled and not any(f"{folder}/".startswith(f"{point}/") for folder in folders):
        remedy = f"Set training.root to {point}."
        yield Note("warning", point, "none of the training folders is on this volume", remedy)


PART = Part(
    "storage.scratch",
    lambda config: config.storage.enabled and config.storage.scratch is not None,
    _reads,
    _wants,
    stays_when_off=True,
    subject="the scratch volume",
)
