"""AMD's GPUs, from amdgpu's files in sysfs. Those do not say in a lasting format whether one is throttled."""

from contextlib import suppress

from hostprep.node.system.kfd import KFD, amd_gpus
from hostprep.node.system.machine import Machine
from hostprep.protocol.top import GpuSample, GpuUser, unread_gpu


def amd_samples(machine: Machine) -> list[GpuSample]:
    return [_gpu(machine, index, *found) for index, found in enumerate(amd_gpus(machine).items())]


def _gpu(machine: Machine, index: int, node: str, address: str) -> GpuSample:
    gpu, device = unread_gpu(index), f"/sys/bus/pci/devices/{address}"
    sensors = next(iter(machine.glob(f"{device}/hwmon/hwmon*")), device)

    def number(*paths: str) -> int | None:
        for path in paths:
            with suppress(OSError, ValueError):
                return int(machine.text(path) or "")
        return None

    with suppress(OSError):
        gpu["name"] = machine.text(f"{device}/product_name") or None
    gpu["load"] = number(f"{device}/gpu_busy_percent")
    gpu["memory_used"] = number(f"{device}/mem_info_vram_used")
    gpu["memory_total"] = number(f"{device}/mem_info_vram_total")
    # The junction's, or the edge's. An MI300 has only the first.
    sensor = f"{sensors}/temp{2 if machine.exists(f'{sensors}/temp2_input') else 1}"
    if (millidegrees := number(f"{sensor}_input")) is not None:
        gpu["temperature"] = millidegrees // 1000
    if millidegrees := number(f"{sensor}_crit"):
        gpu["temperature_limit"] = millidegrees // 1000
    if (microwatts := number(f"{sensors}/power1_average", f"{sensors}/power1_input")) is not None:
        gpu["power"] = microwatts / 1e6
    if (microwatts := number(f"{sensors}/power1_cap")) is not None:
        gpu["power_limit"] = microwatts / 1e6
    gpu_id = number(f"{node}/gpu_id")
    gpu["processes"] = [
        GpuUser(pid=int(pid), name=None, user=None, job=None, memory=memory)
        for pid in machine.names(f"{KFD}/proc")
        if (memory := number(f"{KFD}/proc/{pid}/vram_{gpu_id}"))
    ]
    return gpu
