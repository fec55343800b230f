"""How much a node can hold: its memory, and each GPU's."""

from functools import partial
from typing import TypedDict

from hostprep.errors import HostprepError
from hostprep.node.probe import nvml
from hostprep.node.probe.hardware import PCI_DEVICES, pci_gpus
from hostprep.node.probe.host_health import memory
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest, section

_FIRST_WITH_BF16 = 8  # compute capability


class GpuCapacity(TypedDict):
    name: str
    vendor: str
    uuid: str | None
    memory: int | None  # None if it does not say, as where it shares the host's
    has_bf16: bool


class Capacity(TypedDict):
    memory: int
    gpus: list[GpuCapacity]


@section
def capacity(machine: Machine, request: ProbeRequest) -> Capacity:
    gpus = [
        GpuCapacity(
            name=gpu["name"] or "GPU",
            vendor="nvidia",
            uuid=gpu["uuid"],
            memory=gpu["memory"],
            has_bf16=(gpu["capability"] or _FIRST_WITH_BF16) >= _FIRST_WITH_BF16,
        )
        for gpu in nvml.reading(machine)["gpus"]
    ]
    if not gpus and (amd := [gpu for gpu in pci_gpus.read(machine, request) if gpu["driver"] == "amdgpu"]):
        gpus = within(nvml.DEADLINE, "amdgpu", partial(_amd, machine, [gpu["address"] for gpu in amd]))
    return Capacity(memory=memory.read(machine, request)["total"], gpus=gpus)


def _amd(machine: Machine, addresses: list[str]) -> list[GpuCapacity]:
    gpus = []
    for folder in (f"{PCI_DEVICES}/{address}" for address in addresses):
        name, size = machine.text(f"{folder}/product_name"), machine.text(f"{folder}/mem_info_vram_total")
        vram = int(size) if size else None
        gpus.append(GpuCapacity(name=name or "AMD GPU", vendor="amd", uuid=None, memory=vram, has_bf16=True))
    return gpus


def card_named(node: Capacity, name: str) -> GpuCapacity:
    """`name` is as in CUDA_VISIBLE_DEVICES."""
    for index, card in enumerate(node["gpus"]):
        is_meant = name == str(index) or (name.startswith("GPU-") and str(card["uuid"]).startswith(name))
        if is_meant and card["memory"]:
            return card
    raise HostprepError(f"the memory of GPU {name} could not be read")
