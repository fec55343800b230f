"""GPUs as the PCI bus shows them, which needs no driver, and the CPUs."""

import os
import re
from contextlib import suppress
from typing import TypedDict

from hostprep.errors import UnreadableError
from hostprep.node.probe import nvml
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest, section

PCI_DEVICES = "/sys/bus/pci/devices"
NVIDIA_VERSION_FILE = "/proc/driver/nvidia/version"
FABRIC_MANAGER_UNIT = "nvidia-fabricmanager.service"

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd"}
# VGA, 3D and other display controllers, and the "processing accelerator" that an MI300X is.
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
_CONNECTX_7 = "0x1021"


class PciGpu(TypedDict):
    address: str
    vendor: str
    device: str
    driver: str | None
    has_display: bool


def of_this_host(gpus: list[PciGpu]) -> list[PciGpu]:
    """Without those that are passed through to a virtual machine."""
    return [gpu for gpu in gpus if gpu["driver"] != "vfio-pci"]


@section
def pci_gpus(machine: Machine, request: ProbeRequest) -> list[PciGpu]:
    # A kernel without a PCI bus, as in a micro-VM, has no GPU on it.
    # gVisor shows no bus at all, and NVML then speaks for the GPUs.
    is_hidden = not machine.exists(PCI_DEVICES) and not machine.names("/sys/bus")
    if is_hidden and not nvml.reading(machine)["gpus"]:
        raise UnreadableError(f"{PCI_DEVICES} is not there, so GPUs cannot be counted")
    gpus = []
    for address in machine.names(PCI_DEVICES):
        folder = f"{PCI_DEVICES}/{address}"
        vendor = _VENDORS.get(machine.text(f"{folder}/vendor") or "")
        if vendor and (kind := machine.text(f"{folder}/class") or "").startswith(_GPU_CLASSES):
            link = machine.path(f"{folder}/driver")
            driver = os.path.basename(os.readlink(link)) if link.is_symlink() else None
            device = machine.text(f"{folder}/device") or ""
            is_vga = kind.startswith(_GPU_CLASSES[0])
            gpu = PciGpu(address=address, vendor=vendor, device=device, driver=driver, has_display=is_vga)
            gpus.append(gpu)
    return gpus


@section
def nvidia_module(machine: Machine, request: ProbeRequest) -> str | None:
    """The version of the loaded kernel module."""
    found = re.search(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", machine.text(NVIDIA_VERSION_FILE) or "")
    return found[1] if found else None


@section
def has_nvswitch(machine: Machine, request: ProbeRequest) -> bool:
    """NVIDIA's bridges on the bus, or the Mellanox device through which a B200 board's are managed."""
    for folder in machine.glob(f"{PCI_DEVICES}/*"):
        vendor, kind = machine.text(f"{folder}/vendor"), machine.text(f"{folder}/class") or ""
        if vendor == "0x10de" and kind.startswith("0x0680"):
            return True
        if vendor == "0x15b3" and machine.text(f"{folder}/device") == _CONNECTX_7:
            # Only root may read it, and not every device answers.
            with suppress(OSError):
                if "SW_MNG" in (machine.text(f"{folder}/vpd") or ""):
                    return True
    return False


class DriverSigns(TypedDict):
    open_module: bool  # the loaded NVIDIA module
    nouveau: bool
    runfile: bool
    smi: bool
    nvcc: bool
    amdgpu: str | None  # the loaded module's version; the kernel's own has none
    kfd: bool


@section
def driver_signs(machine: Machine, request: ProbeRequest) -> DriverSigns:
    return DriverSigns(
        open_module="Open Kernel Module" in (machine.text(NVIDIA_VERSION_FILE) or ""),
        nouveau=any(map(machine.exists, ("/sys/module/nouveau", "/sys/module/nova_core"))),
        runfile=any(map(machine.exists, ("/usr/bin/nvidia-uninstall", "/usr/local/bin/nvidia-uninstall"))),
        smi=machine.exists("/usr/bin/nvidia-smi"),
        nvcc=any(map(machine.exists, ("/usr/local/cuda/bin/nvcc", "/usr/bin/nvcc"))),
        amdgpu=machine.text("/sys/module/amdgpu/version"),
        kfd=machine.exists("/dev/kfd"),
    )


class Cpus(TypedDict):
    numa_nodes: int
    governors: list[str]  # those on offer; none without cpufreq
    idle_driver: str | None


@section
def cpus(machine: Machine, request: ProbeRequest) -> Cpus:
    offered = machine.glob("/sys/devices/system/cpu/cpufreq/policy*/scaling_available_governors")
    idle_driver = machine.text("/sys/devices/system/cpu/cpuidle/current_driver")
    return Cpus(
        numa_nodes=max(1, len(machine.glob("/sys/devices/system/node/node[0-9]*"))),
        governors=(machine.text(offered[0]) or "").split() if offered else [],
        idle_driver=None if idle_driver == "none" else idle_driver,
    )
