"""NVMe queues, trimming and mount options."""

import json
import re
from collections.abc import Iterator, Sequence

from hostprep.assets import render
from hostprep.config.schema import HostConfig
from hostprep.errors import UnreadableError, UnsupportedError
from hostprep.node.probe.scratch import block_disks
from hostprep.node.probe.storage import Disk, lifetimes_in, mounts, nvme_disks, real_path_in
from hostprep.node.probe.system import system
from hostprep.node.system.mounts import holding
from hostprep.protocol.changes import key
from hostprep.provision.host import Host, Part, overridden, service
from hostprep.provision.resources import Item, Note, Resource, file, keys, unit_keys
from hostprep.provision.topics import scratch
from hostprep.provision.topics.scratch_disks import is_empty
from hostprep.wording import size_text, some_of

_RULES = "/etc/udev/rules.d/90-hostprep-nvme.rules"
_REPLACES = {"noatime": ("atime", "relatime", "strictatime"), "ro": ("rw",)}


def _queue(disk: str, attribute: str) -> str:
    return f"/sys/block/{disk}/queue/{attribute}"


def _queue_reads(_: HostConfig) -> list[str]:
    disks = ("nvme*", "md*", "dm-*")
    patterns = [_queue("nvme*", "scheduler"), *(_queue(disk, "read_ahead_kb") for disk in disks)]
    return [key("file", _RULES), *keys("sysfs", *patterns)]


def _queues(host: Host) -> Iterator[Item]:
    scheduler, read_ahead = host.config.storage.scheduler, host.config.storage.read_ahead
    disks = host.snapshot[nvme_disks]
    if not disks:
        raise UnsupportedError("this machine has no NVMe disk")
    read_aheads = [_queue(disk["name"], "read_ahead_kb") for disk in disks]
    own_read_aheads = {path: int(host.without_ours("sysfs", path)) for path in read_aheads}
    # The head of a multipath disk has no scheduler.
    schedulers = [_queue(disk["name"], "scheduler") for disk in disks if not disk["stacked"]]
    schedulers = host.matching("sysfs", schedulers.__contains__)

    if scheduler and (conflict := host.conflict("scheduler", scheduler, _RULES)):
        yield overridden("NVMe scheduler", conflict, keys("sysfs", *schedulers))
        scheduler = None
    if scheduler:
        yield from (
            Resource("sysfs", path, scheduler, "NVMe orders requests by itself") for path in schedulers
        )

    floor = read_ahead // 1024 if read_ahead else None
    conflict = host.conflict("read_ahead", str(floor), _RULES) if floor else None
    # tuned's ">4096" is a floor as well, and two floors agree.
    if conflict and not (conflict["value"] or "").startswith((">", "=>")):
        yield overridden("NVMe read-ahead", conflict, keys("sysfs", *read_aheads))
        floor = None
    for path, own in own_read_aheads.items() if floor else ():
        yield Resource(
            "sysfs", path, str(max(own, floor or 0)), "data sets and checkpoints are read in long runs"
        )

    if scheduler or floor:
        rules = render(
            "udev-nvme.rules.j2", scheduler=scheduler, floor=floor, lower=numbers_below(floor or 1)
        )
        yield file(_RULES, rules, "sets them again at boot, and for a disk that is added later")


def numbers_below(limit: int) -> str:
    """A udev pattern for 0 to limit - 1: udev can match a number but not compare it."""
    digits = str(limit)
    patterns = ["[0-9]" * length for length in range(1, len(digits))]
    for index, digit in enumerate(digits):
        if digit != "0":
            patterns.append(f"{digits[:index]}[0-{int(digit) - 1}]" + "[0-9]" * (len(digits) - index - 1))
    return "|".join(patterns)


def _trim(host: Host) -> Iterator[Item]:
    if host.snapshot[system]["container"]:
        raise UnsupportedError("a container cannot trim its host's disks")
    yield from service(host, "fstrim.timer", "an SSD that is told of free blocks keeps its write speed")


def _mount_reads(config: HostConfig) -> list[str]:
    return [*keys("mount", *config.storage.mounts), *keys("fstab", *config.storage.mounts)]


def _mounts(host: Host) -> Iterator[Item]:
    for point, options in host.config.storage.mounts.items():
        try:
            # So that an option which is dropped from the list goes, while the others stay.
            live, listed = (host.without_ours(kind, point) for kind in ("mount", "fstab"))
        except UnsupportedError as error:
            yield Note(
                "not_applicable", point, error.message, keeps=(key("mount", point), key("fstab", point))
            )
            continue
        if "ro" in options and (written := _written_under(host, point)):
            remedy = "Take `ro` out of storage.mounts, or keep data sets on a file system of their own."
            yield Note("error", point, f"it cannot be read-only: it holds {written}", remedy)
            continue
        if options:
            why = f"{' and '.join(options)}, from storage.mounts"
            yield Resource("mount", point, _with(live, options, live=True), why)
            yield Resource("fstab", point, _with(listed, options, live=False), why)
    yield from _idle_disks(host)


def _with(present: str, wanted: Sequence[str], live: bool) -> str:
    swaps = {old: option for option in wanted for old in _REPLACES[option]}
    options = list(dict.fromkeys(swaps.get(option, option) for option in present.split(",")))
    return ",".join(options if live else options + [option for option in wanted if option not in options])


def _mount_point_of(host: Host, path: str) -> str | None:
    mount = holding(host.snapshot[mounts], real_path_in(host.snapshot, path))
    return mount["path"] if mount else None


def _written_under(host: Host, point: str) -> str | None:
    training = host.config.training
    paths = ["/etc", "/var/lib", *([training.runs, training.huggingface] if training.enabled else [])]
    return next((path for path in paths if _mount_point_of(host, path) == point), None)


def _idle_disks(host: Host) -> Iterator[Note]:
    training = host.config.training
    # A container sees its host's disks but not its host's mounts.
    if not training.enabled or host.config.storage.scratch or host.snapshot[system]["container"]:
        return
    unused = [disk for disk in host.snapshot[nvme_disks] if disk["unused"]]
    erased = lifetimes_in(host.snapshot).found["disks"]
    if lasting := [disk for disk in unused if disk["name"] not in erased]:
        unused, candidates, point, caveat = lasting, [training.datasets, training.runs], training.root, ""
    else:
        candidates, point = [training.datasets], training.datasets
        caveat = " A stop erases it, so keep checkpoints elsewhere."
    on_root = [path for path in candidates if _mount_point_of(host, path) == "/"]
    if on_root and unused:
        listed = some_of([f"{disk['name']} ({size_text(disk['size'])})" for disk in unused])
        reason = f"nothing is mounted from {listed}, while {on_root[0]} is on the root disk"
        yield Note("warning", "unused NVMe", reason, _how_to_use(host, unused, point) + caveat)


def _how_to_use(host: Host, unused: list[Disk], point: str) -> str:
    names = [disk["name"] for disk in unused]
    try:
        read = [disk for disk in host.snapshot[block_disks] if disk["name"] in names]
        if read and all((disk["use"] or disk["content"]) and not is_empty(disk) for disk in read):
            return f"hostprep formats only blank disks. Mount one at {point} yourself."
    except UnreadableError:  # the next plan will tell
        pass
    written = point if re.fullmatch(r"[\w/.-]+", point) else json.dumps(point, ensure_ascii=False)
    lines = f"storage: {{scratch: {{mount: {written}}}}}"
    return f"To use the empty ones, add `{lines}` to hostprep.yaml, and run `hostprep apply --format`."


PARTS = [
    scratch.PART,
    Part("storage.nvme", lambda config: config.storage.enabled, _queue_reads, _queues, subject="NVMe tuning"),
    Part(
        "storage.trim",
        lambda config: config.storage.enabled and config.storage.trim,
        lambda _: unit_keys("fstrim.timer"),
        _trim,
        subject="fstrim.timer",
    ),
    Part("storage.mounts", lambda config: config.storage.enabled, _mount_reads, _mounts),
]
