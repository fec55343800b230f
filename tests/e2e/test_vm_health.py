"""What doctor reads only from a real kernel: its log across boots, and an NVMe controller's health page."""

import pytest

from tests.e2e.operator import findings

pytestmark = [pytest.mark.vm, pytest.mark.full]

# The kernel itself has to say it, or the journal does not count it as the kernel's.
OOM_KILL = (
    "cp /usr/bin/tail /run/{name}; "
    "systemd-run --wait -p MemoryMax=30M -p MemorySwapMax=0 /run/{name} /dev/zero; journalctl --sync"
)


def test_the_kernels_log_of_two_boots_and_the_disks_wear(lab, operator):
    vm = lab.vm("vm1")
    operator.manage(vm, ansible_ssh_timeout=60)
    vm.run("mkdir -p /var/log/journal; journalctl --flush; mount -o remount,exec /run")
    vm.run(OOM_KILL.format(name="earlier"))
    vm.reboot()
    vm.run("mount -o remount,exec /run; " + OOM_KILL.format(name="lately"))

    found = findings(operator.hosts("doctor --only kernel", status=None)["vm1"])

    now, before = found["kernel.oom"]["evidence"]
    assert ("(lately)" in now, "(earlier)" in before) == (True, True)
    assert (now.startswith("earlier boot"), before.startswith("earlier boot")) == (False, True)
    assert found["kernel.xid"]["status"] == "pass"
    assert found["disk.nvme"]["summary"] == "3 disks, at most 0% worn"
