"""File systems and the disks under them."""

import signal

import pytest

from tests.node.checks.conftest import findings

GIB = 2**30
WELL = {"critical": 0, "spare": 100, "least_spare": 10, "used": 3, "media_errors": 0}
FULL = {"size": 100 * GIB, "free": 0, "inodes": 9, "free_inodes": 9}
NFS = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 / /data rw - nfs4 nas:/data rw\n"


@pytest.mark.parametrize(
    ("size", "free", "free_inodes", "status"),
    [
        (100, 50, 500, "pass"),
        (100, 8, 500, "warn"),
        (100, 2, 500, "fail"),
        (30_000, 600, 500, "pass"),
        (100, 50, 1, "fail"),
    ],
)
def test_space_is_short_only_by_share_and_amount_together_or_by_inodes(
    machine, size, free, free_inodes, status
):
    usage = {"size": size * GIB, "free": free * GIB, "inodes": 1000, "free_inodes": free_inodes}
    machine.sections["space"] = {"/data": usage}
    assert findings(machine)["disk.space"].status == status


@pytest.mark.parametrize(
    ("section", "value", "check", "status"),
    [
        ("space", {"/data": {"error": "/data did not answer within 5 s"}}, "disk.space", "fail"),
        ("space", {"/data": {"error": "Permission denied"}}, "disk.space", "unknown"),
        ("space", {"/data": {"error": "Permission denied"}, "/": FULL}, "disk.space", "fail"),
        ("nvme_wear", {"nvme0": WELL}, "disk.nvme", "pass"),
        ("nvme_wear", {"nvme0": WELL | {"used": 90}}, "disk.nvme", "warn"),
        ("nvme_wear", {"nvme0": WELL | {"spare": 4}}, "disk.nvme", "fail"),
        ("nvme_wear", {"nvme0": WELL, "nvme1": {"error": "it hangs"}}, "disk.nvme", "unknown"),
        ("nvme_wear", {"nvme0": {"used": "edited"}}, "disk.nvme", "unknown"),
    ],
)
def test_what_could_not_be_read_is_unknown_and_hides_no_fault(machine, section, value, check, status):
    machine.sections[section] = value
    assert findings(machine)[check].status == status


def test_checkpoints_on_nfs_are_pointed_out(machine):
    assert findings(machine)["disk.checkpoints"].status == "pass"
    machine.put({"/proc/self/mountinfo": NFS})
    assert findings(machine)["disk.checkpoints"].evidence == ["/data/runs: nfs4"]


def test_a_mount_that_hangs_ends_as_a_finding(machine, monkeypatch):
    """A statvfs that never returns stands in for a dead NFS server."""
    monkeypatch.setattr("hostprep.node.probe.storage.DEADLINE", 0.5)
    monkeypatch.setattr("os.statvfs", lambda _: signal.pause())
    machine.sections["shared_memory"] = [GIB, GIB]
    verdict = findings(machine)["disk.space"]
    assert (verdict.status, verdict.summary) == ("fail", "/ hangs")


def test_a_disk_that_only_root_can_ask_is_unknown_and_asks_for_sudo(machine, monkeypatch):
    machine.put({"/sys/class/nvme/nvme0/model": "any", "/dev/nvme0": ""})
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    verdict = findings(machine)["disk.nvme"]
    assert (verdict.status, verdict.remedy) == ("unknown", "Run the command with sudo.")
