"""Telling a volume that is there from one that is missing, stale or silent."""

import errno
import os
import threading
from types import SimpleNamespace

import pytest

from hostprep.node.jobs import volumes
from hostprep.node.jobs.volumes import VolumeCheck

ROOT = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
DISK = "2 1 259:0 / /data rw - xfs /dev/nvme0n1 rw\n"
NFS = "3 1 0:50 / /shared rw - nfs4 10.0.0.1:/shared rw\n"
AUTOFS = "4 1 0:51 / /shared rw - autofs systemd-1 rw\n"
UNIT = {"/etc/systemd/system/shared.mount": "[Mount]\nWhat=10.0.0.1:/shared\nWhere=/shared\nType=nfs4\n"}
FSTAB = {"/etc/fstab": "# UUID=0 /old xfs\n/dev/sda1 / ext4 defaults\nUUID=1 /data/ xfs nofail 0 0\n"}
HOSTS = {"/etc/hosts": "10.0.0.1 node1\n"}
# Linux, fs/nfs/super.c and nfs_iostat.h: the fifth and sixth counters are of the server's bytes.
STATS = (
    "device 10.0.0.1:/shared mounted on /shared with fstype nfs4 statvers=1.1\n\tbytes:\t0 9 0 0 0 {} 0 0\n"
)
NO_DISK = "/data is not mounted, since its disk UUID=1 is missing"
NO_NFS = "/shared is not mounted from the NFS server 10.0.0.1"


def reason(machine, *folders, **options):
    outage = VolumeCheck(machine, folders, **options).wait()
    return outage and outage.reason


@pytest.mark.parametrize(
    ("files", "table", "folder", "wanted"),
    [
        (FSTAB, DISK, "/data/runs/demo", None),
        (FSTAB, "", "/data/runs/demo", NO_DISK),
        (FSTAB, "", "/database", None),
        (FSTAB, "", "/old/demo", None),
        (FSTAB | {"/dev/disk/by-uuid/1": ""}, "", "/data", "/data is not mounted from UUID=1"),
        (FSTAB, "", "/link/runs", NO_DISK),
        (UNIT, "", "/shared/runs", NO_NFS),
        (UNIT, AUTOFS, "/shared/runs", NO_NFS),
        (UNIT, AUTOFS + NFS, "/shared/runs", None),
        (UNIT | HOSTS, "", "/shared", "/shared is not mounted from the NFS server node1 (10.0.0.1)"),
        ({"/etc/fstab": "UUID=1 /data xfs\n/data/shared /shared none bind\n"}, NFS, "/shared", NO_DISK),
        (
            {"/etc/fstab": "tmpfs /my\\040disk tmpfs\n"},
            "",
            "/my disk/a",
            "/my disk is not mounted from tmpfs",
        ),
        ({"/etc/fstab": "UUID=1 /data xfs noauto\n"}, "", "/data", None),
    ],
)
def test_a_folder_needs_every_volume_on_its_way(machine, files, table, folder, wanted):
    machine.put(files | {"/proc/self/mountinfo": ROOT + table})
    machine.path("/link").symlink_to("srv/../data/inner")
    assert reason(machine, "/home", folder) == wanted


def test_a_mount_that_nothing_declares_is_missed_once_it_has_been_seen(machine):
    machine.put({"/proc/self/mountinfo": ROOT + NFS})
    first = VolumeCheck(machine, ["/shared/runs"])
    assert first.wait() is None
    machine.put({"/proc/self/mountinfo": ROOT})
    assert reason(machine, "/shared/runs", seen=first.seen) == NO_NFS


@pytest.mark.parametrize(
    ("number", "wanted"),
    [(errno.ESTALE, "/shared from the NFS server 10.0.0.1 is stale"), (errno.EACCES, None)],
)
def test_only_an_error_of_the_file_system_counts(machine, monkeypatch, number, wanted):
    def statvfs(path):
        raise OSError(number, os.strerror(number))

    machine.put({"/proc/self/mountinfo": ROOT + NFS})
    monkeypatch.setattr(os, "statvfs", statvfs)
    assert reason(machine, "/shared/runs") == wanted


def test_a_server_is_silent_only_while_no_bytes_move(machine, monkeypatch):
    asked, answer, now = threading.Event(), threading.Event(), [0.0]
    monkeypatch.setattr(os, "statvfs", lambda path: (asked.set(), answer.wait()))
    monkeypatch.setattr(volumes, "time", SimpleNamespace(monotonic=lambda: now[0]))
    machine.put({"/proc/self/mountinfo": ROOT + NFS})
    check = VolumeCheck(machine, ["/shared"])
    assert asked.wait(60)

    def after(seconds, written):
        machine.put({"/proc/self/mountstats": STATS.format(written)})
        for _ in range(seconds):
            now[0] += 1
            outage = check.outage()
        return outage

    assert [after(8, written) for written in (1, 2, 3)] == [None] * 3
    now[0] += 600  # as when the process was starved, or the machine suspended
    assert check.outage() is None
    assert after(8, 3).reason == "the NFS server 10.0.0.1 does not answer for /shared"
    answer.set()
    assert check.wait() is None
