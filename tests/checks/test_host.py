"""The host and its software, from a stand-in /sys and /proc."""

import signal
import struct

import pytest

from tests.checks.conftest import findings, problems

GIB = 2**30


def add_ports(machine, last):
    usual = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}
    usual |= {"link_layer": "InfiniBand", "counters/link_downed": "1"}
    for number, told in enumerate([usual] * 3 + [usual | last]):
        folder = f"/sys/class/infiniband/mlx5_{number}"
        machine.put({f"{folder}/ports/1/{name}": text for name, text in told.items()})
        machine.put({f"{folder}/board_id": "MT_1"})


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ({}, {}),
        ({"state": "1: DOWN", "phys_state": "2: Polling"}, {"rdma.state": "fail"}),
        ({"state": "2: INIT"}, {"rdma.state": "fail"}),
        ({"state": "1: DOWN", "phys_state": "3: Disabled", "link_layer": "Ethernet"}, {}),
        ({"rate": "100 Gb/sec (1X NDR)"}, {"rdma.rate": "fail"}),
        ({"counters/link_downed": "40"}, {"rdma.errors": "warn"}),
    ],
)
def test_rdma_ports(machine, last, expected):
    add_ports(machine, last)
    assert problems(findings(machine), "rdma.") == expected


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("NCCL_SOCKET_IFNAME=eth", "pass"),
        ("NCCL_SOCKET_IFNAME==eth", "fail"),
        ("NCCL_SOCKET_IFNAME=^docker", "pass"),
        ("NCCL_IB_HCA==mlx5_0:1,mlx5_9", "warn"),
        ("NCCL_TOPO_FILE=/opt/topo.xml", "fail"),
        ("# NCCL_IB_HCA=none", "skip"),
    ],
)
def test_nccl_names_devices_that_are_there(machine, line, status):
    add_ports(machine, {})
    machine.put({"/etc/nccl.conf": line, "/sys/class/net/eth0/mtu": "9000"})
    assert findings(machine)["nccl.devices"].status == status


@pytest.mark.parametrize(
    ("acs", "iommu", "flags", "expected"),
    [
        (0, "identity", "", {}),
        (0b11101, "DMA-FQ", "", {"host.acs": "warn", "host.iommu": "warn"}),
        (0b11101, "DMA-FQ", " hypervisor", {}),
    ],
)
def test_two_gpus_and_an_adapter_behind_one_switch(machine, acs, iommu, flags, expected):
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


WELL = {"critical": 0, "spare": 100, "least_spare": 10, "used": 3, "media_errors": 0}
FULL = {"size": 100 * GIB, "free": 0, "inodes": 9, "free_inodes": 9}
NFS = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 / /data rw - nfs4 nas:/data rw\n"


@pytest.mark.parametrize(
    ("section", "value", "check", "status"),
    [
        ("shared_memory", [2**26, 2**26], "host.shm", "warn"),
        ("shared_memory", [100 * GIB, GIB], "host.shm", "warn"),
        ("shared_memory", [100 * GIB, 60 * GIB], "host.shm", "pass"),
        ("memory", {"total": 100 * GIB, "available": 5 * GIB, "swapped": 9 * GIB}, "host.swap", "warn"),
        ("memory", {"total": 100 * GIB, "available": 50 * GIB, "swapped": 9 * GIB}, "host.swap", "pass"),
        ("limits", {"job a": {"memlock": None, "open_files": 1024}}, "host.limits", "warn"),
        ("limits", {"job a": {"memlock": 8, "open_files": None}}, "host.limits", "pass"),
        ("space", {"/data": {"error": "/data did not answer within 5 s"}}, "disk.space", "fail"),
        ("space", {"/data": {"error": "Permission denied"}}, "disk.space", "unknown"),
        ("space", {"/data": {"error": "Permission denied"}, "/": FULL}, "disk.space", "fail"),
        ("clock_is_kept", False, "host.clock", "warn"),
        ("listeners", [{"protocol": "tcp", "port": 8265, "process": "ray"}], "host.firewall", "warn"),
        ("nvme_wear", {"nvme0": WELL}, "disk.nvme", "pass"),
        ("nvme_wear", {"nvme0": WELL | {"used": 90}}, "disk.nvme", "warn"),
        ("nvme_wear", {"nvme0": WELL | {"spare": 4}}, "disk.nvme", "fail"),
        ("nvme_wear", {"nvme0": WELL, "nvme1": {"error": "it hangs"}}, "disk.nvme", "unknown"),
        ("nvme_wear", {"nvme0": {"used": "edited"}}, "disk.nvme", "unknown"),
    ],
)
def test_vitals(machine, section, value, check, status):
    machine.sections[section] = value
    assert findings(machine)[check].status == status


def test_checkpoints_on_nfs(machine):
    assert findings(machine)["disk.checkpoints"].status == "pass"
    machine.put({"/proc/self/mountinfo": NFS})
    assert findings(machine)["disk.checkpoints"].evidence == ["/data/runs: nfs4"]


LIBRARY = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so."
DOCKER = {"/usr/bin/dockerd": "", "/usr/bin/nvidia-ctk": ""}


@pytest.mark.parametrize(
    ("files", "sections", "expected"),
    [
        (DOCKER, {}, {}),
        ({"/usr/bin/dockerd": ""}, {}, {"stack.containers": "warn"}),
        (DOCKER | {"/etc/cdi/nvidia.yaml": "libcuda.so.570.1.2"}, {}, {"stack.containers": "fail"}),
        ({}, {"nvidia_module": "570.86.10"}, {"stack.versions": "fail"}),
        ({}, {"has_nvswitch": True}, {"stack.fabric": "fail"}),
        ({"/proc/9/comm": "nv-fabricmanage"}, {"has_nvswitch": True}, {}),
        ({}, {"kernels": {"running": "6.8", "newest": "6.9", "newest_has": []}}, {"stack.next_boot": "warn"}),
        (
            {},
            {"installed": {"nvidia-dkms-580": "1"}, "refuses_own_modules": True},
            {"stack.secure_boot": "fail"},
        ),
        ({}, {"torch_builds": {"a": {"version": "2.9", "cuda": "13.0", "hip": None}}}, {}),
        ({}, {"torch_builds": {"a": {"version": "2.9", "cuda": None, "hip": None}}}, {"stack.torch": "fail"}),
        (
            {f"{LIBRARY}570.86.10": ""},
            {
                "nvidia_module": "570.86.10",
                "torch_builds": {"a": {"version": "2.9", "cuda": "13.0", "hip": None}},
            },
            {"stack.torch": "fail"},
        ),
    ],
)
def test_the_stack(machine, gpus, files, sections, expected):
    gpus("healthy")
    machine.put({f"{LIBRARY}580.65.06": ""} | files)
    machine.sections |= sections
    assert problems(findings(machine), "stack.") == expected


def test_gpudirect_storage_is_missed_only_where_it_is_wanted(machine):
    assert [findings(machine, text)["stack.gds"].status for text in ("", "driver: {gds: true}")] == [
        "skip",
        "warn",
    ]


def test_a_mount_that_hangs_ends_as_a_finding(machine, monkeypatch):
    """A statvfs that never returns stands in for a dead NFS server."""
    monkeypatch.setattr("hostprep.node.probe.storage.DEADLINE", 0.5)
    monkeypatch.setattr("os.statvfs", lambda _: signal.pause())
    machine.sections["shared_memory"] = [GIB, GIB]
    verdict = findings(machine)["disk.space"]
    assert (verdict.status, verdict.summary) == ("fail", "/ hangs")
