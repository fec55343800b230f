"""The PCI tree, from a stand-in /sys."""

import struct

import pytest

from tests.node.checks.conftest import findings, problems


@pytest.mark.parametrize(
    ("acs", "iommu", "flags", "expected"),
    [
        (0, "identity", "", {}),
        (0b11101, "DMA-FQ", "", {"host.acs": "warn", "host.iommu": "warn"}),
        (0b11101, "DMA-FQ", " hypervisor", {}),
    ],
)
def test_acs_and_the_iommu_warn_only_on_bare_metal(machine, acs, iommu, flags, expected):
    def plug(path, files):
        machine.put({f"/sys/devices/{path}/{name}": content for name, content in files.items()})
        machine.path(f"/sys/bus/pci/devices/{path[-12:]}").symlink_to(machine.path(f"/sys/devices/{path}"))

    switch = "pci0000:00/0000:00:01.0/0000:01:00.0"
    bridge = {"vendor": "0x1000", "class": "0x060400"}
    plug(switch, bridge | {"config": bytes(4096)})
    for slot, vendor, kind in (
        (3, "0x10de", "0x030200"),
        (4, "0x10de", "0x030200"),
        (5, "0x15b3", "0x020700"),
    ):
        port = f"{switch}/0000:02:0{slot}.0"
        plug(port, bridge | {"config": bytes(256) + struct.pack("<IHH", 0x1000D, 0, acs) + bytes(3832)})
        told = {
            "vendor": vendor,
            "class": kind,
            "device": "0x2330",
            "numa_node": "1",
            "iommu_group/type": iommu,
        }
        plug(f"{port}/0000:0{slot}:00.0", told)
    machine.put({"/proc/cpuinfo": f"flags: fpu{flags}", "/sys/class/infiniband/mlx5_0/board_id": ""})
    machine.path("/sys/class/infiniband/mlx5_0/device").symlink_to(
        machine.path("/sys/bus/pci/devices/0000:05:00.0")
    )

    found = findings(machine)

    assert problems(found, ("host.acs", "host.iommu", "host.topology")) == expected
    assert found["host.topology"].evidence[1].split()[:5] == ["GPU", "0", "0000:03:00.0", "1", "mlx5_0"]
