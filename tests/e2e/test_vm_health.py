"""What doctor reads only from a real kernel: its log across boots, an NVMe's health page, a device cgroup."""

import base64

import pytest

from hostprep.bundle import node_program
from tests.e2e.operator import findings

pytestmark = [pytest.mark.vm, pytest.mark.full]

# The kernel itself has to say it, or the journal does not count it as the kernel's.
OOM_KILL = (
    "cp /usr/bin/tail /run/{name}; "
    "systemd-run --wait -p MemoryMax=30M -p MemorySwapMax=0 /run/{name} /dev/zero; journalctl --sync"
)
PRINT_WITHHELD = """
from hostprep.node.system.machine import Machine
from hostprep.node.probe.gpu_health import withheld_gpus
print(*withheld_gpus.read(Machine(), None))
"""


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


def test_a_device_cgroup_withholds_gpus_even_from_root(lab):
    vm = lab.vm("vm1")
    vm.run("base64 --decode > /run/node.pyz", input=base64.b64encode(node_program()).decode())
    vm.run("for n in 0 1 2; do mknod /dev/nvidia$n c 195 $n; done")

    def withheld(properties):
        command = f"systemd-run --quiet --pipe --setenv PYTHONPATH=/run/node.pyz {properties} python3"
        return vm.run(command, input=PRINT_WITHHELD).stdout.split()

    assert withheld("") == []
    assert withheld("-p DevicePolicy=closed -p DeviceAllow=/dev/nvidia1") == ["/dev/nvidia0", "/dev/nvidia2"]
