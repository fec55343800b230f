"""GPUs as the PCI bus shows them, which needs no driver, and the CPUs."""

import os
import re
from typing import TypedDict

from hostprep.node.machine import Machine, UnreadableError
from hostprep.node.snapshot import Request, section

_PCI = "/sys/bus/pci/devices"
_VENDORS = {"0x10de": "nvidia", "0x1002": "amd"}
# VGA, 3D and other display controllers, and the "processing accelerator" that an MI300X is.
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")


class PciGpu(TypedDict):
    address: str
    vendor: str
    device: str
    driver: str | None


@section
def pci_gpus(machine: Machine, request: Request) -> list[PciGpu]:
    # A kernel without a PCI bus, as in a micro-VM, has no GPU on it.
    if not machine.exists(_PCI) and not machine.names("/sys/bus"):
        raise UnreadableError(f"{_PCI} is not there, so GPUs cannot be counted")
    gpus = []
    for address in machine.names(_PCI):
        folder = f"{_PCI}/{address}"
        vendor = _VENDORS.get(machine.text(f"{folder}/vendor") or "")
        if vendor and (machine.text(f"{folder}/class") or "").startswith(_GPU_CLASSES):
            link = machine.path(f"{folder}/driver")
            driver = os.path.basename(os.readlink(link)) if link.is_symlink() else None
            device = machine.text(f"{folder}/device") or ""
            gpus.append(PciGpu(address=address, vendor=vendor, device=device, driver=driver))
    return gpus


@section
def nvidia_module(machine: Machine, request: Request) -> str | None:
    """The version of the loaded kernel module."""
    found = re.search(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", machine.text("/proc/driver/nvidia/version") or "")
    return found[1] if found else None


class Cpus(TypedDict):
    numa_nodes: int
    governors: list[str]  # those on offer; none without cpufreq
    idle_driver: str | None


@section
def cpus(machine: Machine, request: Request) -> Cpus:
    offered = machine.glob("/sys/devices/system/cpu/cpufreq/policy*/scaling_available_governors")
    idle_driver = machine.text("/sys/devices/system/cpu/cpuidle/current_driver")
    return Cpus(
        numa_nodes=max(1, len(machine.glob("/sys/devices/system/node/node[0-9]*"))),
        governors=(machine.text(offered[0]) or "").split() if offered else [],
        idle_driver=None if idle_driver == "none" else idle_driver,
    )
