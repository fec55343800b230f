import re
import subprocess

import pytest

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.launch_health import PREFLIGHT_CHECKS
from hostprep.node.checks.registry import CHECKS, run_checks
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.kernel_events import kernel_events, kernel_subjects
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest, Snapshot
from tests.node.checks.conftest import problems

KERNEL_CHECKS = [name for name in CHECKS if name.startswith("kernel.")]
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1"


class Journalled(Machine):
    """Its entries are the boot, the hour, the level and the message. The present boot is "now"."""

    has_systemd = True

    def __init__(self, root, *entries):
        super().__init__(root)
        self.entries = entries

    def run(self, *argv, timeout=30):
        wanted = next((word.removeprefix("--grep=") for word in argv if word.startswith("--grep=")), "")
        lines = [
            f"2026-01-05T{hour:02}:00:00+0000 kernel: {text}\n"
            for boot, hour, level, text in self.entries
            if re.search(wanted, text)
            and (boot == "now") == ("--boot" in argv or "--dmesg" in argv)
            and (level <= 3 or "--priority=err" not in argv)
        ]
        return subprocess.CompletedProcess(argv, 0, "".join(lines), "")


def judged(machine):
    snapshot = take_snapshot(machine, ProbeRequest(), [kernel_events, kernel_subjects])
    return run_checks(snapshot, CheckPolicy(), KERNEL_CHECKS)


def test_the_journal_says_which_boot_is_the_present_one_whatever_the_clock_did(tmp_path):
    machine = Journalled(
        tmp_path,
        ("first", 1, 4, XID),
        ("second", 2, 5, "Linux version 6.8.0"),
        ("second", 3, 4, XID),
        ("second", 4, 3, "nvme nvme0: controller is down"),
        ("now", 13, 5, "Linux version 6.8.0"),
        ("now", 6, 3, XID),
        ("now", 7, 3, "ena 0000:00:05.0: the flux is purple"),
    )
    found = judged(machine)
    assert problems(found) == {"kernel.xid": "fail", "kernel.disks": "warn", "kernel.unknown": "warn"}
    assert found["kernel.xid"].summary == "a GPU has fallen off the bus, in 3 boots"
    assert found["kernel.xid"].evidence[0].startswith("3 times")
    assert found["kernel.unknown"].evidence == [
        "<3>2026-01-05T07:00:00+0000 kernel: ena 0000:00:05.0: the flux is purple"
    ]


@pytest.mark.parametrize(("priority", "expected"), [(3, {"kernel.unknown": "warn"}), (6, {}), (27, {})])
def test_without_a_journal_the_kernels_buffer_is_read(tmp_path, priority, expected):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").write_text(
        f"{priority},1,1000,-;nvme nvme0: the flux is purple\n SUBSYSTEM=nvme\n"
    )
    assert problems(judged(Machine(tmp_path))) == expected


def test_an_earlier_releases_snapshot_passes_only_what_it_looked_for():
    event = {"kind": "xid", "device": "0000:3b:00", "code": 79, "count": 1, "line": XID}
    stored = Snapshot({"kernel_events": {"value": [event | {"boots": 1, "is_old": False}]}}, {})
    assert problems(run_checks(stored, CheckPolicy(), KERNEL_CHECKS)) == {
        "kernel.xid": "fail",
        "kernel.driver": "unknown",
        "kernel.iommu": "unknown",
        "kernel.unknown": "unknown",
    }


def test_the_kernels_log_holds_no_launch_back():
    assert not set(PREFLIGHT_CHECKS) & set(KERNEL_CHECKS)
