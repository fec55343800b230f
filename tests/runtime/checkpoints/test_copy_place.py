"""Which places count as another disk, on a made-up /sys and mount table.

`slaves` is as in torvalds/linux, block/holder.c. `loop/backing_file` and NFS's options are as public scripts
and mount listings show them. The lines of btrfs, ZFS and the tunnels were not checked against a source.
"""

from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.node.jobs.copy_status import copy_fields
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import JobSpec
from hostprep.runtime.checkpoints.copy_place import CopyPlace
from hostprep.runtime.checkpoints.disks import Disks
from hostprep.runtime.checkpoints.rclone_settings import RcloneSettings
from tests.runtime.configs import runtime_config

# Each with those that it is made of.
DEVICES = {
    **dict.fromkeys(("sda", "sda/sda1", "sda/sda2", "sda/sda3", "sdb", "sdc", "sdd", "sde"), ()),
    **dict.fromkeys(("nvme0n1", "nvme1n1", "nvme1n1/nvme1n1p9", "loop0", "zram0"), ()),
    "md0": ("nvme0n1", "nvme1n1"),
    "dm-0": ("md0",),
    "dm-1": ("md0",),
    "dm-2": ("sda/sda3",),
}
MOUNTS = {
    "/": "sda/sda1 ext4",
    "/x/partition": "sda/sda2 ext4",
    "/x/bound": "sda/sda1 ext4",
    "/x/encrypted": "dm-2 ext4",
    "/x/second disk": "sdb xfs",
    "/x/array": "dm-0 xfs",
    "/x/array/volume": "dm-1 xfs",
    "/x/member": "nvme1n1/nvme1n1p9 ext4",
    "/x/image": "loop0 ext4",
    "/x/zram": "zram0 ext4",
    "/x/memory": "tmpfs tmpfs",
    "/x/btrfs": "/dev/sdc btrfs",
    "/x/subvolume": "/dev/sdd btrfs",
    "/x/tank": "tank/runs zfs",
    "/x/tank2": "tank/backup zfs",
    "/x/shared": "node1:/shared nfs4 rw,addr=10.0.0.1,clientaddr=10.0.0.2",
    "/x/export": "10.0.0.1:/backup nfs4 rw,addr=10.0.0.1,clientaddr=10.0.0.2",
    "/x/filer": "filer:/backup nfs4 rw,addr=10.0.0.9,clientaddr=10.0.0.2",
    "/x/own": "node2:/usr nfs4 rw,addr=10.0.0.2,clientaddr=10.0.0.2",
    "/x/efs": "127.0.0.1:/ nfs4 rw,port=20101,addr=127.0.0.1,clientaddr=127.0.0.1",
    "/x/efs2": "127.0.0.1:/ nfs4 rw,port=20102,addr=127.0.0.1,clientaddr=127.0.0.1",
    "/x/automount": "systemd-1 autofs",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    devices, numbers = root / "sys/devices", {name: f"8:{at}" for at, name in enumerate(DEVICES)}

    def link(path, device):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).symlink_to(devices / device)

    def write(path, text):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)

    for name, lower in DEVICES.items():
        write(devices / name / ("partition" if "/" in name else "size"), "1\n")
        link(f"sys/dev/block/{numbers[name]}", name)
        link(f"sys/class/block/{Path(name).name}", name)
        for each in lower:
            link(devices / name / "slaves" / Path(each).name, each)
    for name in ("sdc", "sdd"):
        link(f"sys/fs/btrfs/uuid/devices/{name}", name)
    write(devices / "loop0/loop/backing_file", "/usr/bin/env\n")
    lines = []
    for at, (point, mount) in enumerate(MOUNTS.items()):
        source, fstype, options = f"{mount} rw".split()[:3]
        number, point = numbers.get(source, f"0:{at}"), point.replace(" ", "\\040")
        lines.append(f"{at} 1 {number} / {point} rw - {fstype} {source} {options}\n")
    write("proc/self/mountinfo", "".join(reversed(lines)))
    write(
        "etc/fstab", "UUID=1 /x/absent\\040disk ext4 nofail\n#a /x/gone ext4\nb /x/automount nfs\nc / ext4\n"
    )
    write("etc/systemd/system/x-unit.mount", "[Mount]\nWhere=/x/unit\n")
    return root


def place(root, copy_to):
    return CopyPlace(runtime_config("demo", "out", copy_to).job, {}, Disks(root))


@pytest.mark.parametrize(
    ("output", "copy_to", "shared"),
    [
        ("/x/runs", "/x/backup", "the disk sda"),
        ("/x/runs", "/x/partition", "the disk sda"),
        ("/x/runs", "/x/bound/a", "the disk sda"),
        ("/x/runs", "/x/encrypted", "the disk sda"),
        ("/x/runs", ":local:/x/partition", "the disk sda"),
        ("/x/runs", ":alias,remote='/x/partition':a", "the disk sda"),
        ("/x/array", "/x/array/volume", "the disk nvme0n1"),
        ("/x/array", "/x/member", "the disk nvme1n1"),
        ("/x/btrfs", "/x/subvolume", "the disk sdc"),
        ("/x/tank", "/x/tank2", "the pool tank"),
        ("/x/shared/runs", "/x/shared/backup", "the file server 10.0.0.1"),
        ("/x/shared/runs", "/x/export", "the file server 10.0.0.1"),
        ("/x/runs", "/x/own", "the disk sda"),
        ("/x/memory/a", "/x/memory/b", "the same file system"),
    ],
)
def test_the_same_storage_under_another_name(root, output, copy_to, shared):
    assert place(root, copy_to).overlap(Path(output)).endswith(f" on {shared}")


@pytest.mark.parametrize(
    ("output", "copy_to", "doubt"),
    [
        ("/x/runs", "/x/second disk/a", None),
        ("/x/array", "/x/backup", None),
        ("/x/runs", "/x/shared", None),
        ("/x/shared", "/x/filer", None),
        ("/x/efs", "/x/efs2", None),
        ("/x/runs", "s3://bucket", None),
        ("/x/array", "/x/image", None),
        ("/x/runs", "/x/image", "/x/image and /x/runs both lie on the disk sda in the end"),
        ("/x/runs", "/x/memory", "/x/memory is in memory, so a reboot erases it"),
        ("/x/runs", "/x/zram", "/x/zram is in memory, so a reboot erases it"),
        ("/x/array", "/mnt/none", "/mnt/none is on the root disk, since no volume is mounted there"),
    ],
)
def test_other_storage_is_taken_and_doubtful_storage_named(root, output, copy_to, doubt):
    judged = place(root, copy_to)
    assert (judged.absence(), judged.overlap(Path(output)), judged.doubt(Path(output))) == (None, None, doubt)


@pytest.mark.parametrize("volume", ["/x/absent disk", "/x/unit", "/x/automount"])
def test_a_volume_that_is_not_mounted(root, volume):
    assert place(root, f"{volume}/runs").absence().startswith(f"{volume} is not mounted")
    assert place(root, "/x/gone/runs").absence() is None


def test_status_does_not_believe_a_copy_that_was_never_judged(root):
    config = runtime_config("demo", "/x/runs", "/x/partition", copied_step=4)
    shown = copy_fields(Machine(root), config.job, config.state)
    assert (shown["copied_step"], shown["copy_problem"][:9]) == (None, "no backup")
    elsewhere = replace(config.job, copy_to="/x/filer")
    assert copy_fields(Machine(root), elsewhere, config.state) == {"copy_warning": None}


def test_status_shows_no_copy_of_a_job_that_another_node_has_refused(root):
    reason = "on b, checkpoints.copy_to is no backup: this node does not see it"
    config = runtime_config("demo", "/x/runs", "/x/filer", copied_step=4, copy_warning="", reason=reason)
    shown = copy_fields(Machine(root), config.job, config.state)
    assert (shown["copied_step"], shown["copy_problem"]) == (None, "no backup: this node does not see it")


@pytest.mark.parametrize(
    ("stored", "copy_to"), [(":s3,env_auth=true:b/a", "s3://b/a"), (":gcs,env_auth=true:b", "gs://b")]
)
def test_a_stored_connection_string_is_the_same_bucket(stored, copy_to):
    assert JobSpec.loads(runtime_config("demo", "out", stored).job.dumps(), "job.json").copy_to == copy_to


def test_the_users_variables_outrank_hostpreps_defaults():
    own = {"RCLONE_S3_ENV_AUTH": "false", "RCLONE_RETRIES": "5", "RCLONE_S3_NO_CHECK_BUCKET": "false"}
    settings = RcloneSettings.of("s3://b/a", own)
    assert (settings.address, settings.env, settings.bucket_check) == (":s3:b/a", own, None)
