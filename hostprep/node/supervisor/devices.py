"""The job's GPUs on this node: which they are, and which cores and memory lie closest to each."""

import os
from dataclasses import dataclass

from hostprep.errors import UnreadableError
from hostprep.node.probe import nvml
from hostprep.node.system.machine import Machine

_KFD = "/sys/class/kfd/kfd/topology/nodes"


@dataclass(frozen=True)
class Gpu:
    label: str  # its index where that is known, which is the same for every job
    address: str | None  # on the PCI bus


def find(machine: Machine, names: list[str], env: dict[str, str]) -> list[Gpu]:
    """`names` are as in CUDA_VISIBLE_DEVICES: indices, or the beginnings of UUIDs."""
    try:
        cards = nvml.reading(machine)["gpus"] if names else []
    except UnreadableError:
        cards = []
    addresses = [card["address"] for card in cards] or _amd_addresses(machine)
    # CUDA puts the fastest card first, so its order is the bus's only if all are alike.
    is_in_order = len({card["name"] for card in cards}) < 2 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    gpus = []
    for name in names:
        by_uuid = [index for index, card in enumerate(cards) if (card["uuid"] or "").startswith(name)]
        if by_uuid:
            gpus.append(Gpu(str(by_uuid[0]), addresses[by_uuid[0]]))
        else:
            is_known = name.isdecimal() and int(name) < len(addresses) and is_in_order
            gpus.append(Gpu(name, addresses[int(name)] if is_known else None))
    return gpus


def pins(machine: Machine, gpus: list[Gpu]) -> str:
    """For the runtime: "NODE:CORE,CORE" for each rank. Empty if there is no choice, or one is unknown."""
    allowed, found = os.sched_getaffinity(0), []
    for gpu in gpus:
        node = machine.text(f"/sys/bus/pci/devices/{gpu.address}/numa_node") or "-1"
        cores = _numbers(machine.text(f"/sys/devices/system/node/node{node}/cpulist") or "") & allowed
        if not cores or cores == allowed:
            return ""
        found.append(f"{node}:{','.join(map(str, sorted(cores)))}")
    return " ".join(found)


def _numbers(ranges: str) -> set[int]:
    spans = [span.split("-") for span in ranges.split(",") if span]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def _amd_addresses(machine: Machine) -> list[str | None]:
    """In the order that ROCm counts them."""
    addresses: list[str | None] = []
    for node in sorted(machine.names(_KFD), key=int):
        told = dict(line.split(" ", 1) for line in machine.lines(f"{_KFD}/{node}/properties"))
        if int(told.get("simd_count", 0)):
            domain, slot = int(told.get("domain", 0)), int(told["location_id"])
            addresses.append(f"{domain:04x}:{slot >> 8:02x}:{slot >> 3 & 31:02x}.0")
    return addresses
