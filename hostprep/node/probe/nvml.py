"""GPUs as NVIDIA's driver shows them."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, TypedDict

from hostprep.node.system.deadline import HungError, within
from hostprep.node.system.machine import Machine
from hostprep.protocol.snapshot import ProbeRequest, section

# Without persistence mode, starting NVML takes a second or two for each GPU.
DEADLINE = 30.0

DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, NO_PERMISSION, VERSION_MISMATCH = 9, 12, 4, 18
HUNG = -1
_MODES = ("off", "on")


class Fault(TypedDict):
    code: int  # NVML's own, or HUNG
    message: str


class NvmlGpu(TypedDict):
    address: str | None
    name: str | None
    uuid: str | None
    fault: Fault | None
    settings: dict[str, Any]  # those that the card has; "ecc" is the mode from the next boot on
    power_range: list[int] | None  # watts
    ecc_now: str | None
    memory: int | None
    capability: int | None  # its major number


class Nvml(TypedDict):
    fault: Fault | None
    driver: str | None
    gpus: list[NvmlGpu]


@section
def nvml(machine: Machine, request: ProbeRequest) -> Nvml:
    return reading(machine)


@lru_cache(maxsize=1)
def reading(machine: Machine) -> Nvml:
    try:
        return within(DEADLINE, "NVML", _ask)
    except HungError as error:
        return Nvml(fault=Fault(code=HUNG, message=error.message), driver=None, gpus=[])


def change(address: str, setting: str, value: Any) -> None:
    def call() -> None:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        if setting == "power_limit":
            pynvml.nvmlDeviceSetPowerManagementLimit(handle, value * 1000)
        else:
            switch = pynvml.nvmlDeviceSetEccMode if setting == "ecc" else pynvml.nvmlDeviceSetPersistenceMode
            switch(handle, _MODES.index(value))

    reading.cache_clear()
    within(DEADLINE, "NVML", call)


def _ask() -> Nvml:
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus = [_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
        return Nvml(fault=None, driver=pynvml.nvmlSystemGetDriverVersion(), gpus=gpus)
    except pynvml.NVMLError as error:
        return Nvml(fault=Fault(code=error.value, message=str(error)), driver=None, gpus=[])


def _gpu(pynvml: Any, index: int) -> NvmlGpu:
    gpu = NvmlGpu(
        address=None,
        name=None,
        uuid=None,
        fault=None,
        settings={},
        power_range=None,
        ecc_now=None,
        memory=None,
        capability=None,
    )
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci, gpu["name"] = pynvml.nvmlDeviceGetPciInfo(handle), pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError as error:
        gpu["fault"] = Fault(code=error.value, message=str(error))
        return gpu
    gpu["address"] = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    with suppress(pynvml.NVMLError):
        gpu["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
    with suppress(pynvml.NVMLError):
        gpu["memory"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    with suppress(pynvml.NVMLError):
        gpu["capability"] = pynvml.nvmlDeviceGetCudaComputeCapability(handle)[0]
    with suppress(pynvml.NVMLError):
        gpu["settings"]["persistence"] = _MODES[pynvml.nvmlDeviceGetPersistenceMode(handle)]
    with suppress(pynvml.NVMLError):
        gpu["settings"]["power_limit"] = pynvml.nvmlDeviceGetPowerManagementLimit(handle) // 1000
        limits = pynvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)
        gpu["power_range"] = [limit // 1000 for limit in limits]
    with suppress(pynvml.NVMLError):
        now, pending = pynvml.nvmlDeviceGetEccMode(handle)
        gpu["ecc_now"], gpu["settings"]["ecc"] = _MODES[now], _MODES[pending]
    return gpu
