"""The scratch volume with real mdadm, mkfs, udev and reboots. The tests build on each other."""

import hashlib
import os

import pytest

from tests.e2e.operator import Operator, findings
from tests.lab import Lab

pytestmark = [pytest.mark.vm, pytest.mark.full]

KEY = "storage: {scratch: {mount: /data}}"
# The first gets a file system, and the last raw bytes. The two between differ, which RAID 0 has to be told.
DISKS = [64 << 20, 320 << 20, 384 << 20, 64 << 20]
APPLY = "apply --yes --only storage"
MOUNT = "findmnt -no FSTYPE,VFS-OPTIONS /data"

# Takes the place of a program once, and kills the writer that called it.
TRAP = """#!/bin/sh
real=$(PATH=/usr/sbin:/usr/bin command -v {program})
case "$(readlink /proc/$PPID/exe) $*" in */python*{arguments}*) ;; *) exec $real "$@" ;; esac
rm "$0"
{meanwhile}
"""
KILL = "kill -KILL $PPID"
STEPS = {
    "before the array": ("mdadm", "--create", KILL),
    "with half an array": (
        "mdadm",
        "--create",
        '$real "$@"; udevadm settle; $real --stop "$2"; for last; do :; done; '
        f'$real --zero-superblock "$last"; {KILL}',
    ),
    "after the array": ("mdadm", "--create", f'$real "$@"; {KILL}'),
    "with half a file system": (
        "mkfs.xfs",
        "",
        f'$real "$@"; for last; do :; done; dd if=/dev/zero of="$last" bs=512 seek=1 count=999; {KILL}',
    ),
    "after the file system": ("sync", "/dev/", KILL),
    "before fstab": ("udevadm", "trigger", KILL),
    "before the mount": ("mount", "--target", KILL),
    "after the mount": ("mount", "--target", f'$real "$@"; {KILL}'),
}


def digests(vm, *indexes):
    """Taken outside the machine."""
    vm.run("sync")
    return [hashlib.sha256(list(vm.disks)[index].read_bytes()).hexdigest() for index in indexes]


def device(vm, index):
    listed = vm.run("lsblk -dnro SERIAL,PATH").stdout.splitlines()
    return next(line.split()[1] for line in listed if line.startswith(f"lab{index} "))


def blank(vm, *indexes):
    for index in indexes:
        path = list(vm.disks)[index]
        os.truncate(path, 0)
        os.truncate(path, vm.disks[path])


def start_afresh(vm):
    vm.run("""
        umount /data; mdadm --stop --scan; udevadm settle
        sed -i /x-hostprep/d /etc/fstab; rm -f /var/lib/hostprep/scratch.json; systemctl daemon-reload""")
    blank(vm, 1, 2)
    vm.run("echo 1 > /proc/sys/vm/drop_caches; udevadm trigger --settle --subsystem-match=block")


def set_trap(vm, program, arguments, meanwhile):
    script = TRAP.format(program=program, arguments=arguments, meanwhile=meanwhile)
    vm.run(f"install /dev/stdin /usr/local/sbin/{program}", input=script)


def interrupt(site, step, flags=""):
    set_trap(site.vm, *STEPS[step])
    said = site.run(f"{APPLY} {flags}", status=1).said
    assert site.vm.run("ls /usr/local/sbin").stdout == "", f"it did not get as far as {step}: {said}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Lab() as lab:
        site = Operator(lab, tmp_path_factory.mktemp("site"))
        site.vm = vm = lab.vm("vm1", disks=DISKS, networks=("cluster",))
        site.manage(vm, ansible_ssh_timeout=60)
        vm.run(f"""
            mkdir /tmp/files; echo precious > /tmp/files/model; mkfs.ext4 -q -d /tmp/files {device(vm, 0)}
            head -c 1M /dev/urandom | dd of={device(vm, 3)} bs=1M seek=1 iflag=fullblock""")
        site.with_data = digests(vm, 0, 3)
        site.configure(KEY)
        yield site


def test_no_disk_changes_without_both_the_key_and_the_flag(site):
    before = digests(site.vm, 0, 1, 2, 3)
    site.configure("{}")
    assert KEY in site.run("apply --yes --format --only storage,training").said
    site.configure(KEY)
    said = site.run(APPLY, status=3).said
    assert "QEMU NVMe Ctrl, serial lab1, 320 MiB" in said
    assert "QEMU NVMe Ctrl, serial lab2, 384 MiB" in said
    assert digests(site.vm, 0, 1, 2, 3) == before


def test_two_empty_disks_become_one_volume_that_holds_across_a_reboot(site):
    vm = site.vm
    said = site.run("apply --yes --format --only storage,training").said
    assert [line.split("serial ")[1][:4] for line in said.splitlines() if "-format " in line] == [
        "lab1",
        "lab2",
    ]
    vm.ssh("sudo -u trainer sh -c 'echo kept > /data/runs/checkpoint'", check=True)
    vm.run("echo renamed > /etc/hostname; echo 127.0.1.1 renamed >> /etc/hosts")
    vm.reboot()
    assert vm.run(MOUNT).stdout.split() == ["xfs", "rw,noatime"]
    assert vm.run("cat /data/runs/checkpoint /sys/block/md*/md/level").stdout == "kept\nraid0\n"
    assert int(vm.run("df --output=size -B1 /data").stdout.split()[1]) > max(DISKS) * 1.5
    assert digests(vm, 0, 3) == site.with_data
    assert site.hosts("apply --yes --format --only storage,training")["vm1"]["status"] == "unchanged"


def test_rollback_and_a_removed_key_leave_the_data(site):
    assert "it stays at /data" in site.run("rollback --yes").said
    site.configure("{}")
    site.run("apply --yes --only storage,training")
    site.configure(KEY)
    assert site.vm.run("cat /data/runs/checkpoint; grep -c x-hostprep /etc/fstab").stdout == "kept\n1\n"


def test_an_array_that_was_stopped_is_started_with_its_data(site):
    site.vm.run("umount /data; mdadm --stop --scan")
    site.run(APPLY)
    assert site.vm.run("cat /data/runs/checkpoint").stdout == "kept\n"


def test_the_boot_goes_on_without_a_disk_and_the_data_returns_with_it(site):
    vm = site.vm
    disks, vm.disks = vm.disks, dict(list(vm.disks.items())[:2])
    try:
        vm.reboot()
        assert "has lost QEMU NVMe Ctrl, serial lab2" in site.run(f"{APPLY} --format", status=1).said
        assert vm.ssh("sudo -u trainer mkdir -p /data/runs").returncode != 0
    finally:
        vm.disks = disks
    vm.reboot()
    assert vm.run("cat /data/runs/checkpoint").stdout == "kept\n"


def test_disks_that_come_back_blank_are_named_and_formatted_only_with_the_flag(site):
    vm = site.vm
    vm.run("sync")
    vm.power_off()
    blank(vm, 1, 2)
    vm.power_on()
    finding = findings(site.hosts("doctor", status=1)["vm1"])["disk.scratch"]
    assert finding["summary"] == "the scratch volume of /data is gone"
    before = digests(vm, 1, 2)
    assert "its volume is gone" in site.run("apply --yes --only storage,training", status=3).said
    assert (digests(vm, 1, 2), vm.run("ls -A /data").stdout) == (before, "")
    site.run("apply --yes --format --only storage,training")
    assert vm.run("findmnt -no FSTYPE -T /data/runs; grep -c x-hostprep /etc/fstab").stdout == "xfs\n1\n"


def test_killed_at_each_step_the_next_apply_goes_on_without_the_flag(site):
    start_afresh(site.vm)
    for index, step in enumerate(STEPS):
        interrupt(site, step, "" if index else "--format")
    site.run(APPLY)
    assert site.vm.run(MOUNT).stdout.split() == ["xfs", "rw,noatime"]
    site.vm.run("touch /data/x; source=$(findmnt -no SOURCE /data); umount /data && xfs_repair -n $source")
    assert site.vm.run("grep -c x-hostprep /etc/fstab").stdout == "1\n"


def test_files_that_someone_has_put_on_an_unfinished_volume_stay(site):
    start_afresh(site.vm)
    interrupt(site, "after the file system", "--format")
    site.vm.run("mount /dev/md/hostprep-* /mnt && echo mine > /mnt/file")
    assert "it is mounted at /mnt" in site.run(f"{APPLY} --format", status=1).said
    site.vm.run("umount /mnt")
    site.run(f"{APPLY} --format")
    assert site.vm.run("cat /data/file").stdout == "mine\n"


def test_a_disk_that_gets_data_after_the_plan_is_left_by_the_node(site):
    vm = site.vm
    start_afresh(vm)
    set_trap(vm, "udevadm", "settle", f"mkswap {device(vm, 2)}")
    before = digests(vm, 1)
    assert "was not formatted: it has the signature of swap" in site.run(f"{APPLY} --format", status=1).said
    assert digests(vm, 1) == before


def test_one_disk_gets_ext4_without_raid_while_a_program_writes_to_the_other(site):
    vm = site.vm
    start_afresh(vm)
    vm.run(f"systemd-run --unit=guest --property=StandardOutput=file:{device(vm, 1)} sleep infinity")
    site.configure("storage: {scratch: {mount: /data, filesystem: ext4}}")
    assert "has it open for writing" in site.run(f"{APPLY} --format").said
    assert vm.run("findmnt -no FSTYPE,SOURCE /data").stdout.split() == ["ext4", device(vm, 2)]
    assert digests(vm, 0, 3) == site.with_data
