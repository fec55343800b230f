"""Disks, mounts and free space."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import TypedDict

from hostprep.errors import UnreadableError
from hostprep.node.jobs.status import specs, statuses
from hostprep.node.system import mounts as mount_table
from hostprep.node.system import nfs, nfs_folders
from hostprep.node.system.deadline import within
from hostprep.node.system.declared_mounts import declared_mounts
from hostprep.node.system.ephemeral import Ephemeral, Lifetimes, survey
from hostprep.node.system.machine import Machine, describe
from hostprep.protocol.job_spec import JobSpec, is_folder
from hostprep.protocol.snapshot import NotReadError, ProbeRequest, Snapshot, section

DEADLINE = 5.0
_WRITERS_DEADLINE = 15.0
_STORAGE = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|nfs4?|cifs|lustre|beegfs|ceph|gpfs|wekafs|virtiofs"
)


@section
def mounts(machine: Machine, request: ProbeRequest) -> dict[str, mount_table.Mount]:
    return mount_table.mounts(machine)


@section
def boot_mounts(machine: Machine, request: ProbeRequest) -> list[str]:
    """The points that fstab has mounted at every boot."""
    entries = [line.split() for line in machine.lines(mount_table.FSTAB) if not line.lstrip().startswith("#")]
    at_boot = [each for each in entries if len(each) > 2 and "noauto" not in "".join(each[3:4]).split(",")]
    points = [mount_table.unescape(entry[1]).rstrip("/") for entry in at_boot]
    return _without_links(machine, points)


def _without_links(machine: Machine, points: list[str]) -> list[str]:
    table = mount_table.mounts(machine)

    def is_link(point: str) -> bool:
        # Looking at a mount whose server is dead would never end.
        is_remote = nfs.is_nfs(mount_table.holding(table, point))
        return not (point in table or is_remote) and machine.path(point).is_symlink()

    return [point for point in points if point.startswith("/") and not is_link(point)]


@section
def mount_points(machine: Machine, request: ProbeRequest) -> list[str]:
    """All that a job waits for: those of fstab, `noauto` or not, and of mount units."""
    return _without_links(machine, list(declared_mounts(machine)))


@section
def ephemeral(machine: Machine, request: ProbeRequest) -> Ephemeral:
    return survey(machine, mount_table.mounts(machine))


def lifetimes_in(snapshot: Snapshot) -> Lifetimes:
    try:
        return Lifetimes(snapshot[mounts], snapshot[ephemeral])
    except NotReadError:  # a snapshot that an earlier release saved
        return Lifetimes({}, Ephemeral(mounts={}, disks={}, volume=None))


def lifetimes_on(machine: Machine) -> Lifetimes:
    table = mount_table.mounts(machine)
    return Lifetimes(table, survey(machine, table))


@section
def job_losses(machine: Machine, request: ProbeRequest) -> dict[str, str | None]:
    """For each job, what would erase its checkpoints together with their copies."""
    lifetimes, installed = lifetimes_on(machine), specs(machine)
    if not (installed and lifetimes.found["mounts"]):
        return dict.fromkeys(installed)
    saved = {name: job.get("folders") for name, job in statuses(machine).items()}

    def look() -> dict[str, str | None]:
        return {name: job_loss(machine, lifetimes, spec, saved.get(name)) for name, spec in installed.items()}

    return within(DEADLINE, "the jobs' file systems", look)


def job_loss(
    machine: Machine, lifetimes: Lifetimes, spec: JobSpec, saved_in: list[str] | None = None
) -> str | None:
    """A script may save outside its output folder, which shows only once it has."""
    copy_to = _real_path(machine, spec.copy_to) if spec.copy_to and is_folder(spec.copy_to) else spec.copy_to
    for folder in saved_in or [spec.output_dir]:
        if loss := lifetimes.job_loss(_real_path(machine, folder), copy_to):
            return f"{folder} is on {loss}"
    return None


class Disk(TypedDict):
    name: str
    size: int
    stacked: bool  # RAID or device-mapper on top of NVMe
    unused: bool


@section
def nvme_disks(machine: Machine, request: ProbeRequest) -> list[Disk]:
    table = mount_table.mounts(machine).values()
    sources = [mount["source"] for mount in table]
    sources += [line.split()[0] for line in machine.lines("/proc/swaps")]
    busy = {os.path.basename(source) for source in sources}
    busy_numbers = {mount["device"] for mount in table}

    def in_use(name: str) -> bool:
        folder = f"/sys/class/block/{name}"
        number = machine.text(f"{folder}/dev")
        # Members of a ZFS pool or a btrfs volume have neither holders nor a mount of their own.
        pooled = re.search(r"ID_FS_TYPE=(zfs_member|btrfs)", machine.text(f"/run/udev/data/b{number}") or "")
        return name in busy or number in busy_numbers or bool(machine.names(f"{folder}/holders") or pooled)

    disks = []
    for name in machine.names("/sys/block"):
        # nvme0c0n1 is a hidden path of a multipath disk, not a disk.
        is_nvme = re.fullmatch(r"nvme\d+n\d+", name) is not None
        if is_nvme or _rests_on_nvme(machine, name):
            partitions = [entry for entry in machine.names(f"/sys/block/{name}") if entry.startswith(name)]
            size = int(machine.text(f"/sys/block/{name}/size") or 0) * 512
            unused = size > 0 and not any(map(in_use, [name, *partitions]))
            disks.append(Disk(name=name, size=size, stacked=not is_nvme, unused=unused))
    return disks


def _rests_on_nvme(machine: Machine, name: str) -> bool:
    below = machine.names(f"/sys/class/block/{name}/slaves")
    return any(lower.startswith("nvme") or _rests_on_nvme(machine, lower) for lower in below)


class PrivateParent(TypedDict):
    path: str
    uid: int
    gid: int | None  # the group that may pass, if one may


class _OnNfs(TypedDict, total=False):
    error: str  # its file system does not answer
    writers: list[str]  # of root and the requested users, those who may write in it, or make it


class Folder(_OnNfs):
    real_path: str
    empty: bool
    private_parents: list[PrivateParent]


@section
def folders(machine: Machine, request: ProbeRequest) -> dict[str, Folder]:
    """Each NFS mount is asked apart, so that a dead server costs only the folders on it."""
    table, by_mount = mount_table.mounts(machine), dict[str | None, list[str]]()
    for path in dict.fromkeys(path for path in request.names("directory") if path.startswith("/")):
        mount = mount_table.holding(table, path)
        by_mount.setdefault(mount["path"] if mount and nfs.is_nfs(mount) else None, []).append(path)

    def look(paths: list[str]) -> dict[str, Folder]:
        return {path: _folder(machine, path) for path in paths}

    found = within(DEADLINE, "the training folders' file system", partial(look, by_mount.pop(None, [])))
    for point, paths in by_mount.items():
        try:
            found |= within(DEADLINE, str(point), partial(look, paths))
            asked = partial(_writers, machine, paths, ["root", *request.names("user")])
            for path, writers in within(_WRITERS_DEADLINE, str(point), asked).items():
                found[path]["writers"] = writers
        except UnreadableError as error:
            found |= {
                at: Folder(real_path=at, empty=False, private_parents=[], error=error.message) for at in paths
            }
    return found


def _writers(machine: Machine, paths: list[str], users: list[str]) -> dict[str, list[str]]:
    nearest = {
        path: next(str(at) for at in (path, *PurePosixPath(path).parents) if machine.exists(str(at)))
        for path in paths
    }
    writers = {
        folder: [user for user in dict.fromkeys(users) if nfs_folders.may_write(machine, folder, user)]
        for folder in set(nearest.values())
    }
    return {path: writers[folder] for path, folder in nearest.items()}


def _real_path(machine: Machine, path: str) -> str:
    return "/" + os.path.relpath(os.path.realpath(machine.path(path)), os.path.realpath(machine.root))


def real_path_in(snapshot: Snapshot, path: str) -> str:
    folder = snapshot[folders].get(path)
    return folder["real_path"] if folder else path


def _folder(machine: Machine, path: str) -> Folder:
    real = _real_path(machine, path)
    try:
        with os.scandir(machine.path(path)) as entries:
            empty = all(entry.name == "lost+found" for entry in entries)
    except OSError as error:
        empty = isinstance(error, FileNotFoundError)
    return Folder(real_path=real, empty=empty, private_parents=list(_private_parents(machine, real)))


def _private_parents(machine: Machine, path: str) -> Iterator[PrivateParent]:
    for parent in map(str, list(PurePosixPath(path).parents)[:-1]):
        with suppress(OSError):
            status = machine.path(parent).stat()
            if not status.st_mode & stat.S_IXOTH:
                gid = status.st_gid if status.st_mode & stat.S_IXGRP else None
                yield PrivateParent(path=parent, uid=status.st_uid, gid=gid)


class Space(TypedDict, total=False):
    size: int
    free: int  # to a user other than root
    inodes: int
    free_inodes: int
    error: str


@section
def space(machine: Machine, request: ProbeRequest) -> dict[str, Space]:
    """Of every writable file system that holds data, once each."""
    points: dict[str, str] = {}
    for path, mount in sorted(mount_table.mounts(machine).items()):
        if path == "/" or (_STORAGE.fullmatch(mount["fstype"]) and "ro" not in mount["options"]):
            points.setdefault(mount["device"], path)
    found = {}
    for path in points.values():
        try:
            found[path] = within(DEADLINE, path, partial(_space, machine, path))
        except UnreadableError as error:
            found[path] = Space(error=describe(error))
    return found


def _space(machine: Machine, path: str) -> Space:
    usage = os.statvfs(machine.path(path))
    return Space(
        size=usage.f_blocks * usage.f_frsize,
        free=usage.f_bavail * usage.f_frsize,
        inodes=usage.f_files,
        free_inodes=usage.f_favail,
    )
