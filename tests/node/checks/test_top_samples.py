"""The samples of `top`: the real pynvml on the stand-in library, and the files that amdgpu documents."""

import os
import signal

import pytest

from hostprep.node.top import gpus as sampling
from hostprep.node.top.nvidia import NvmlSampler


@pytest.fixture
def sample(machine, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLER", sampler := NvmlSampler())
    yield lambda patience=30: sampling.gpu_samples(machine, patience)
    if sampler._child:
        os.kill(sampler._child[0], signal.SIGKILL)
        os.waitpid(sampler._child[0], 0)


def test_throttling_is_told_of_its_own_gpu(gpus, sample):
    gpus("brake")
    found, problems = sample()
    assert ([gpu["throttling"] for gpu in found], problems) == ([["power cap"], ["power brake"]], [])
    assert (found[0]["memory_total"], found[0]["power_limit"], found[0]["error"]) == (80 * 2**30, 700, None)


def test_a_lost_gpu_keeps_its_place(gpus, sample):
    gpus("lost")
    assert [(gpu["load"], gpu["error"]) for gpu in sample()[0]] == [(0, None), (None, "GPU is lost")]


@pytest.mark.parametrize(
    ("mode", "patience", "said"),
    [("hang", 0.1, "NVML has not answered"), ("crash", 30, "NVML crashed"), ("unloaded", 30, "Not Loaded")],
)
def test_a_driver_that_fails_never_passes_for_a_node_without_gpus(gpus, sample, mode, patience, said):
    gpus(mode)
    for _ in range(2):
        found, (problem,) = sample(patience)
        assert (found, said in problem) == ([], True)


def test_amds_gpus_come_from_sysfs(machine, sample):
    node, device = "/sys/class/kfd/kfd/topology/nodes/2", "/sys/bus/pci/devices/0000:0c:00.0"
    sensors = {"temp2_input": 71000, "temp2_crit": 100000, "power1_input": 512000000, "power1_cap": 750000000}
    machine.put(
        {f"{device}/hwmon/hwmon3/{name}": str(value) for name, value in sensors.items()}
        | {"/sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\nlocation_id 0"}
        | {f"{node}/properties": "simd_count 1216\nlocation_id 3072\ndomain 0", f"{node}/gpu_id": "45412"}
        | {f"{device}/gpu_busy_percent": "93", f"{device}/mem_info_vram_used": "2048"}
        | {"/sys/class/kfd/kfd/proc/77/vram_45412": "1024", "/sys/class/kfd/kfd/proc/78/vram_45412": "0"}
        | {"/proc/77/comm": "python", "/proc/77/environ": "A=1\0HOSTPREP_JOB=demo\0"}
    )
    (gpu,), _ = sample()
    figures = [gpu[name] for name in ("load", "memory_used", "temperature", "power", "throttling")]
    assert figures == [93, 2048, 71, 512, None]
    assert [(process["pid"], process["job"]) for process in gpu["processes"]] == [(77, "demo")]
