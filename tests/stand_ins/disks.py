"""Disks as sparse files, with the attributes that the lab's VM shows in sysfs. The real wipefs reads them."""

import subprocess

from hostprep.node.system.machine import Machine
from tests.stand_ins.machine import StandInMachine

SIZE = 400 << 20


class MachineWithDisks(StandInMachine):
    """A command that would write to a disk fails the test, since the stand-in does not play it."""

    def add_disk(self, name, model="Fast Disk", serial=None, size=SIZE, transport="pcie"):
        number = len(self.names("/sys/block"))
        serial = serial or f"S{number}"
        attributes = {
            "size": size // 512,
            "dev": f"259:{number}",
            "ro": 0,
            "wwid": f"eui.{serial}",
            "device/model": f"{model}    ",
            "device/serial": f"{serial}    ",
            "device/transport": transport,
            "queue/read_ahead_kb": 128,
        }
        self.put({f"/sys/block/{name}/{attribute}": f"{value}\n" for attribute, value in attributes.items()})
        self.path("/sys/class/block").mkdir(parents=True, exist_ok=True)
        self.path(f"/sys/class/block/{name}").symlink_to(f"../../block/{name}")
        self.put({f"/dev/{name}": ""})
        with open(self.path(f"/dev/{name}"), "r+b") as disk:
            disk.truncate(size)

    def add_multipath_disk(self, number, transport="pcie"):
        """Its `device` is the subsystem, which links to the controller, and its path is a hidden disk.

        Linux, drivers/nvme/host: multipath.c (nvme_mpath_set_live), core.c (nvme_init_subsystem), sysfs.c.
        """
        self.add_disk(f"nvme{number}n1")
        subsystem = self.path(f"/sys/block/nvme{number}n1/device")
        (subsystem / "transport").unlink()
        path = f"/sys/block/nvme{number}c{number}n1"
        self.put({f"{path}/hidden": "1", f"{path}/device/transport": transport})
        (subsystem / f"nvme{number}").symlink_to(self.path(f"{path}/device"))

    def write_at(self, name, offset, data):
        with open(self.path(f"/dev/{name}"), "r+b") as disk:
            disk.seek(offset)
            disk.write(data)

    def make_swap(self, name, uuid="5d1e0c52-0000-4000-8000-000000000000"):
        """Any signature will do, and this one comes with util-linux."""
        Machine().output("mkswap", "--uuid", uuid, str(self.path(f"/dev/{name}")))

    def run(self, *argv, timeout=30):
        if argv[:2] == ("wipefs", "--no-act"):
            return Machine().run(*argv)
        if argv == ("udevadm", "settle"):
            return subprocess.CompletedProcess(argv, 0, "", "")
        return super().run(*argv, timeout=timeout)
