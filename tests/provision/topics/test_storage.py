from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostprep.provision.topics.storage import numbers_below
from tests.provision.plans import notes, wanted

ROOT = "1 0 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
DATA = "2 1 259:0 / /data rw,nosuid,relatime - xfs /dev/nvme0n1 rw\n"


def disk(name, read_ahead=128):
    values = {"size": 2**31, "queue/read_ahead_kb": read_ahead, "queue/scheduler": "none [mq-deadline]"}
    return {f"/sys/block/{name}/{attribute}": str(value) for attribute, value in values.items()}


@given(limit=st.integers(1, 10**6), offset=st.integers(-1100, 1100))
def test_the_udev_pattern_matches_exactly_the_lower_numbers(limit, offset):
    number = abs(limit + offset)
    matches = any(fnmatchcase(str(number), pattern) for pattern in numbers_below(limit).split("|"))
    assert matches == (number < limit)


def test_nvme_and_raid_on_it_are_tuned_and_nothing_is_lowered(machine):
    machine.put(disk("nvme0n1") | disk("nvme1n1", 8192) | disk("nvme0c0n1") | disk("sda") | disk("md0"))
    machine.put({"/sys/class/block/md0/slaves/nvme0n1": ""})
    assert wanted(machine.plan("storage.nvme"), "sysfs") == {
        "/sys/block/nvme0n1/queue/scheduler": "none",
        "/sys/block/nvme1n1/queue/scheduler": "none",
        "/sys/block/nvme0n1/queue/read_ahead_kb": "2048",
        "/sys/block/md0/queue/read_ahead_kb": "2048",
    }


def test_without_nvme_nothing_is_written(machine):
    plan = machine.plan("storage.nvme")
    assert (plan.changes, notes(plan, "not_applicable")) == (
        [],
        {"NVMe tuning": "this machine has no NVMe disk"},
    )


def test_unused_nvme_is_pointed_out_while_data_would_land_on_the_root_disk(machine):
    machine.put(disk("nvme0n1") | disk("nvme1n1"))
    assert "nvme0n1 (1 TiB), nvme1n1" in notes(machine.plan("storage"), "warning")["unused NVMe"]
    machine.put({"/proc/self/mountinfo": ROOT + DATA})
    assert notes(machine.plan("storage"), "warning") == {}


def test_mount_options_replace_their_opposites_and_keep_the_rest(machine):
    machine.put({"/proc/self/mountinfo": ROOT + DATA, "/etc/fstab": "UUID=1 /data xfs relatime,nofail 0 2\n"})
    plan = machine.plan("storage.mounts", "storage: {mounts: {/data/: noatime}}")
    assert (wanted(plan, "fstab"), wanted(plan, "mount")) == (
        {"/data": "noatime,nofail"},
        {"/data": "rw,noatime"},
    )


@pytest.mark.parametrize(("point", "held"), [("/", "/etc"), ("/data", "/data/runs")])
def test_what_must_be_written_is_never_made_read_only(machine, point, held):
    machine.put({"/proc/self/mountinfo": ROOT + DATA, "/etc/fstab": f"UUID=1 {point} xfs defaults\n"})
    plan = machine.plan("storage.mounts", f"storage: {{mounts: {{{point}: ro}}}}")
    assert (plan.changes, notes(plan, "error")) == ([], {point: f"it cannot be read-only: it holds {held}"})


def test_no_folder_is_made_under_a_volume_that_is_absent(machine):
    plan = machine.plan("training.user", "storage: {mounts: {/data: noatime}}")
    assert wanted(plan, "directory") == {}
    assert notes(plan, "error")["/data/runs"] == "it belongs on /data, where nothing is mounted"


def test_nor_under_one_that_only_fstab_names(machine):
    machine.put({"/etc/fstab": "UUID=1 /data xfs nofail 0 2\n"})
    assert "/data/runs" in notes(machine.plan("training.user"), "error")


def test_a_parent_that_the_user_may_not_enter_is_named(machine):
    machine.path("/data").mkdir(mode=0o700)
    assert notes(machine.plan("training.user"), "warning") == {
        "/data": "trainer may not enter it to reach its folders"
    }
