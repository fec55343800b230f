"""How the GPUs reach each other and the network: the PCI tree, RDMA ports, and what NCCL is told of them."""

import os
import re
import struct
from contextlib import suppress
from typing import TypedDict

from hostprep.errors import NeedsRootError, UnsupportedError
from hostprep.node.jobs import status
from hostprep.node.probe.hardware import PCI_DEVICES, of_this_host, pci_gpus
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.snapshot import ProbeRequest, section

NCCL_CONF = "/etc/nccl.conf"

_RDMA = "/sys/class/infiniband"
_COUNTERS = ("link_downed", "symbol_error", "port_rcv_errors", "local_link_integrity_errors")
_NAMES_DEVICES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_TOPO_FILE")
_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")
_ACS, _ACS_REDIRECTS = 0x000D, 0b1100


class Device(TypedDict):
    kind: str  # gpu or nic
    name: str
    address: str
    numa: int | None
    bridges: list[str]  # from the root port down
    iommu: str | None  # the kind of its domain, such as "identity"


class Topology(TypedDict):
    devices: list[Device]
    is_virtual: bool


@section
def topology(machine: Machine, request: ProbeRequest) -> Topology:
    gpus = [gpu["address"] for gpu in of_this_host(pci_gpus.read(machine, request))]
    if not gpus:
        raise UnsupportedError("there is no GPU on the PCI bus")
    devices = [_device(machine, "gpu", f"GPU {index}", address) for index, address in enumerate(gpus)]
    links = machine.glob(f"{_RDMA}/*/device") or machine.glob("/sys/class/net/*/device")
    for link in links:
        if found := _ADDRESS.findall(os.path.realpath(machine.path(link))):
            devices.append(_device(machine, "nic", link.split("/")[-2], found[-1]))
    return Topology(devices=devices, is_virtual=" hypervisor" in (machine.text("/proc/cpuinfo") or ""))


def _device(machine: Machine, kind: str, name: str, address: str) -> Device:
    numa = int(machine.text(f"{PCI_DEVICES}/{address}/numa_node") or -1)
    return Device(
        kind=kind,
        name=name,
        address=address,
        numa=numa if numa >= 0 else None,
        bridges=_ADDRESS.findall(os.path.realpath(machine.path(f"{PCI_DEVICES}/{address}")))[:-1],
        iommu=machine.text(f"{PCI_DEVICES}/{address}/iommu_group/type"),
    )


@section
def redirecting_bridges(machine: Machine, request: ProbeRequest) -> list[str]:
    """Ports of PCIe switches above a GPU or NIC whose ACS sends traffic between them through the CPU."""
    devices = topology.read(machine, request)["devices"]
    found = []
    for bridge in sorted({bridge for device in devices for bridge in device["bridges"][1:]}):
        space = machine.path(f"{PCI_DEVICES}/{bridge}/config").read_bytes()
        if len(space) < 256:
            raise NeedsRootError("only root can read the PCI bridges' settings")
        offset, seen = 256, set()
        while 256 <= offset <= len(space) - 8 and offset not in seen:
            seen.add(offset)
            header, _, control = struct.unpack_from("<IHH", space, offset)
            if header & 0xFFFF == _ACS and control & _ACS_REDIRECTS:
                found.append(bridge)
            offset = header >> 20
    return found


class RdmaPort(TypedDict):
    name: str  # such as mlx5_0:1
    model: str
    firmware: str
    layer: str  # InfiniBand or Ethernet
    state: str  # in lower case, as is the next
    physical: str
    rate: float  # Gb/s
    counters: dict[str, int]


class Rdma(TypedDict):
    ports: list[RdmaPort]
    complaints: list[str]


@section
def rdma(machine: Machine, request: ProbeRequest) -> Rdma:
    found = Rdma(ports=[], complaints=[])
    for folder in machine.glob(f"{_RDMA}/*/ports/*"):
        try:
            found["ports"].append(_port(machine, folder))
        except (OSError, ValueError) as error:
            found["complaints"].append(f"{folder} cannot be read: {error}")
    if not (found["ports"] or found["complaints"]):
        raise UnsupportedError("there is no InfiniBand or RoCE adapter")
    return found


def _port(machine: Machine, folder: str) -> RdmaPort:
    def last_word(name: str) -> str:
        return (machine.text(f"{folder}/{name}") or "").rpartition(" ")[2].lower()

    adapter, _, number = folder.rsplit("/", 2)
    counters = {}
    for name in _COUNTERS:
        with suppress(OSError, ValueError):  # a virtual function has none
            counters[name] = int(machine.text(f"{folder}/counters/{name}") or "")
    return RdmaPort(
        name=f"{adapter.rpartition('/')[2]}:{number}",
        model=machine.text(f"{adapter}/board_id") or machine.text(f"{adapter}/hca_type") or "",
        firmware=machine.text(f"{adapter}/fw_ver") or "",
        layer=machine.text(f"{folder}/link_layer") or "",
        state=last_word("state"),
        physical=last_word("phys_state"),
        rate=float((machine.text(f"{folder}/rate") or "0").split()[0]),
        counters=counters,
    )


class NcclSetting(TypedDict):
    source: str
    name: str
    value: str


class Nccl(TypedDict):
    settings: list[NcclSetting]  # only those that name devices or files
    interfaces: dict[str, int]  # their MTUs
    adapters: list[str]
    missing_files: list[str]


def assignments(lines: list[str]) -> dict[str, str]:
    """Of two for one name, NCCL takes the first."""
    return dict(line.strip().partition("=")[::2] for line in reversed(lines))


@section
def nccl(machine: Machine, request: ProbeRequest) -> Nccl:
    sources = {}
    for path in (NCCL_CONF, paths.JOB_VARIABLES, "/etc/environment"):
        with suppress(PermissionError):  # with training.env in it, job.env is root's alone
            sources[path] = assignments(machine.lines(path))
    sources |= {f"job {name}": spec.env for name, spec in status.specs(machine).items()}
    settings = [
        NcclSetting(source=source, name=name, value=told[name].strip('"'))
        for source, told in sources.items()
        for name in _NAMES_DEVICES
        if told.get(name)
    ]
    files = (setting["value"] for setting in settings if setting["name"] == "NCCL_TOPO_FILE")
    return Nccl(
        settings=settings,
        interfaces={
            path.split("/")[-2]: int(machine.text(path) or 0) for path in machine.glob("/sys/class/net/*/mtu")
        },
        adapters=machine.names(_RDMA),
        missing_files=[path for path in files if path.startswith("/") and not machine.exists(path)],
    )
