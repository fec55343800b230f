"""The job's GPUs on this node: which they are, and which cores and memory lie closest to each."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PurePosixPath

from hostprep.errors import UnreadableError
from hostprep.node.probe import nvml
from hostprep.node.system.kfd import amd_gpus
from hostprep.node.system.machine import Machine
from hostprep.runtime.pinning import Card, Topology


@dataclass(frozen=True)
class Gpu:
    label: str  # its index where that is known, which is the same for every job
    address: str | None  # on the PCI bus


def find(machine: Machine, names: list[str], env: dict[str, str]) -> list[Gpu]:
    """`names` are as in CUDA_VISIBLE_DEVICES: indices, or the beginnings of UUIDs."""
    cards = _nvidia_cards(machine) if names else []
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


def topology(machine: Machine) -> Topology | None:
    """Of all GPUs, for each rank to find its own. None if there is no choice of cores."""
    allowed = os.sched_getaffinity(0)
    lists = machine.glob("/sys/devices/system/node/node[0-9]*/cpulist")
    of_nodes = {at.split("/")[-2].removeprefix("node"): _numbers(machine.text(at) or "") for at in lists}
    cores = {node: sorted(own & allowed) for node, own in of_nodes.items() if own & allowed}
    if len(cores) < 2:
        return None
    found = _nvidia_cards(machine)
    uuids = [card["uuid"] or "" for card in found]
    cards = []
    for uuid, address in zip_longest(uuids, [card["address"] for card in found] or _amd_addresses(machine)):
        node = _node_of(machine, address)
        cards.append(Card(uuid=uuid or "", node=node if node in cores else None))
    if not any(card["node"] for card in cards):
        return None
    are_alike = len({card["name"] for card in found}) < 2
    return Topology(cards=cards, cores=cores, allowed=sorted(allowed), is_amd=not found, are_alike=are_alike)


def cores_per_rank(machine: Machine, gpus: list[Gpu], ranks: int, pinned: Topology | None) -> int:
    """Physical ones: two threads of one core share its vector units. Pinned ranks share only their node."""
    shares = [min(_physical(machine, os.sched_getaffinity(0)), _quota(machine)) / ranks]
    nodes = Counter(_node_of(machine, gpu.address) for gpu in gpus[:ranks])
    if pinned:
        shares += [
            _physical(machine, own) / nodes[node] for node, own in pinned["cores"].items() if nodes[node]
        ]
    return max(1, int(min(shares)))


def _physical(machine: Machine, cpus: Iterable[int]) -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({machine.text(siblings.format(cpu)) or cpu for cpu in cpus})


def _quota(machine: Machine) -> float:
    """In cores. A rented container sees all of its host's, and may use only a few."""
    own = next((line[3:] for line in machine.lines("/proc/self/cgroup") if line.startswith("0::")), "/")
    groups = [PurePosixPath(own), *PurePosixPath(own).parents]
    limits = [(machine.text(f"/sys/fs/cgroup{group}/cpu.max") or "max").split() for group in groups]
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit[0] != "max"), default=math.inf)


def _node_of(machine: Machine, address: str | None) -> str | None:
    return machine.text(f"/sys/bus/pci/devices/{address}/numa_node")


def _nvidia_cards(machine: Machine) -> list[nvml.NvmlGpu]:
    try:
        return nvml.reading(machine)["gpus"]
    except UnreadableError:
        return []


def _numbers(ranges: str) -> set[int]:
    spans = [span.split("-") for span in ranges.split(",") if span]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def _amd_addresses(machine: Machine) -> list[str | None]:
    return list(amd_gpus(machine).values())
