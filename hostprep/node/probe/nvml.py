"""GPUs as NVIDIA's driver shows them."""

from typing import Any, TypedDict

from hostprep.node.machine import Machine
from hostprep.node.probe.deadline import HungError, within
from hostprep.node.snapshot import Request, section

# Without persistence mode, starting NVML takes a second or two for each GPU.
DEADLINE = 30.0

DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, NO_PERMISSION, VERSION_MISMATCH = 9, 12, 4, 18
HUNG = -1


class Fault(TypedDict):
    code: int  # NVML's own, or HUNG
    message: str


class NvmlGpu(TypedDict):
    address: str | None
    name: str | None
    fault: Fault | None


class Nvml(TypedDict):
    fault: Fault | None
    driver: str | None
    gpus: list[NvmlGpu]


@section
def nvml(machine: Machine, request: Request) -> Nvml:
    try:
        return within(DEADLINE, "NVML", _ask)
    except HungError as error:
        return Nvml(fault=Fault(code=HUNG, message=error.message), driver=None, gpus=[])


def _ask() -> Nvml:
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus = [_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
        return Nvml(fault=None, driver=pynvml.nvmlSystemGetDriverVersion(), gpus=gpus)
    except pynvml.NVMLError as error:
        return Nvml(fault=Fault(code=error.value, message=str(error)), driver=None, gpus=[])


def _gpu(pynvml: Any, index: int) -> NvmlGpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        return NvmlGpu(address=address, name=pynvml.nvmlDeviceGetName(handle), fault=None)
    except pynvml.NVMLError as error:
        return NvmlGpu(address=None, name=None, fault=Fault(code=error.value, message=str(error)))
