"""What only a real kernel shows: live values, the same after a real reboot, and back after a rollback."""

import pytest

from tests.e2e.operator import Operator, fingerprint
from tests.lab import Lab

pytestmark = [pytest.mark.vm, pytest.mark.full]

READINGS = {
    "swappiness": "cat /proc/sys/vm/swappiness",
    "numa_balancing": "cat /proc/sys/kernel/numa_balancing",
    "dirty_ratio": "cat /proc/sys/vm/dirty_ratio",
    "thp": "grep -o '\\[.*]' /sys/kernel/mm/transparent_hugepage/enabled",
    "defrag": "grep -o '\\[.*]' /sys/kernel/mm/transparent_hugepage/defrag",
    "scheduler": "grep -o '\\[.*]' /sys/block/nvme0n1/queue/scheduler",
    "read_ahead": "cat /sys/block/nvme0n1/queue/read_ahead_kb",
    "large_read_ahead": "cat /sys/block/nvme2n1/queue/read_ahead_kb",
    "raid_read_ahead": "cat /sys/block/md*/queue/read_ahead_kb",
    "mount": "findmnt -no VFS-OPTIONS /data",
    "trim": "systemctl is-active fstrim.timer",
    "chrony": "systemctl is-active chrony",
}
# What an image might bring: other values than hostprep's, set again at every boot.
IMAGE = """
cat > /etc/udev/rules.d/60-image.rules <<'END'
ACTION=="add|change", KERNEL=="nvme0n1", ATTR{queue/scheduler}="mq-deadline"
ACTION=="add|change", KERNEL=="nvme2n1", ATTR{queue/read_ahead_kb}="8192"
END
mdadm --create /dev/md0 --run --level=0 --chunk=64 --force --raid-devices=1 /dev/nvme1n1
udevadm control --reload; udevadm trigger --settle --subsystem-match=block
sed -i '/ \\/data /s/defaults/nosuid/' /etc/fstab; mount -o remount,nosuid /data
systemctl disable --now fstrim.timer
"""


def read(vm):
    script = "; ".join(f'echo "$({command})"' for command in READINGS.values())
    return dict(zip(READINGS, vm.run(script).stdout.splitlines(), strict=True))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Lab() as lab:
        site = Operator(lab, tmp_path_factory.mktemp("site"))
        site.vm = vm = lab.vm("vm1")
        site.manage(vm, ansible_ssh_timeout=60)
        vm.run(IMAGE)
        site.stock, site.stock_files = read(vm), fingerprint(vm, "/etc")
        site.write("job/job.yaml", "name: idle\ncommand: [sleep, infinity]\npython: /usr/bin/python3")
        site.configure(
            "kernel: {sysctl: {vm.dirty_ratio: 33}}\nstorage: {mounts: {/data: noatime}}\n"
            "access: {fail2ban: false, confirm_within: 10m}\njobs: [job/job.yaml]"
        )
        site.applied = site.hosts("apply", timeout=1500)["vm1"]
        site.live = read(vm)
        vm.reboot()
        yield site


def test_the_values_are_live_and_hold_after_a_reboot(site):
    assert site.live == {
        "swappiness": "10",
        "numa_balancing": "0",
        "dirty_ratio": "33",
        "thp": "[madvise]",
        "defrag": "[defer]",
        "scheduler": "[none]",
        "read_ahead": "2048",
        "large_read_ahead": "8192",
        "raid_read_ahead": "2048",
        "mount": "rw,nosuid,noatime",
        "trim": "active",
        "chrony": "active",
    }
    assert [name for name in READINGS if site.stock[name] == site.live[name]] == ["large_read_ahead"]
    assert read(site.vm) == site.live


def test_the_job_is_back_with_its_limits(site):
    limits = site.vm.run("cat /proc/$(systemctl show -P MainPID hostprep-job@idle)/limits").stdout
    by_name = {line[:26].strip(): line[26:].split()[:2] for line in limits.splitlines()}
    assert by_name["Max locked memory"] == ["unlimited", "unlimited"]
    assert by_name["Max open files"] == ["1048576", "1048576"]
    assert site.vm.run("su - trainer -c 'ulimit -l'").stdout == "unlimited\n"


def test_the_firewall_allows_sshds_own_port_behind_a_forwarded_one(site):
    assert site.vm.port != 22
    assert "--dport 22 -j ACCEPT" in site.vm.run("iptables -S ufw-user-input").stdout


def test_a_missing_governor_is_not_applicable(site):
    assert {note["subject"]: note["kind"] for note in site.applied["notes"]} == {
        "CPU governor": "not_applicable",
        "GPU driver": "not_applicable",
    }


def test_rollback_puts_the_kernels_values_back(site):
    site.run("rollback", timeout=1500)
    assert read(site.vm) == site.stock
    managed = {change["name"] for change in site.applied["changes"] if change["topic"] != "job"} | {
        "/etc/fstab"
    }
    differing = {word for line in fingerprint(site.vm, "/etc") ^ site.stock_files for word in line.split()}
    assert not differing & managed
