"""Which GPUs a job has, where its ranks are pinned, and what the kernel's log says of them."""

import os
import sys
import time

import pytest

from hostprep.node.supervisor import devices
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.devices import Gpu
from hostprep.node.supervisor.kernel_watch import KernelWatch

SLOTS = ["0000:17:00.0", "0000:b3:00.0"]


@pytest.fixture
def two_sockets(machine, monkeypatch):
    for node, (slot, cores) in enumerate(zip(SLOTS, ("0-1,4", "2-3,5"), strict=True)):
        machine.put({f"/sys/bus/pci/devices/{slot}/numa_node": f"{node}\n"})
        machine.put({f"/sys/devices/system/node/node{node}/cpulist": f"{cores}\n"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5)))

    def cards(*names):
        gpus = [{"address": SLOTS[at], "name": name, "uuid": f"GPU-{at}abc"} for at, name in enumerate(names)]
        monkeypatch.setattr(devices.nvml, "reading", lambda _: {"gpus": gpus})

    return cards


@pytest.mark.parametrize(
    ("cards", "visible", "env", "pins"),
    [
        (("H100", "H100"), ["0", "1"], {}, "0:0,1,4 1:2,3"),
        (("H100", "H100"), ["GPU-1a", "0"], {}, "1:2,3 0:0,1,4"),
        (("H100", "H100"), ["MIG-77"], {}, ""),
        (("T4", "H100"), ["0", "1"], {}, ""),
        (("T4", "H100"), ["1"], {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "1:2,3"),
    ],
)
def test_each_rank_gets_the_node_of_its_own_gpu_or_none_is_guessed(
    machine, two_sockets, cards, visible, env, pins
):
    two_sockets(*cards)
    assert devices.pins(machine, devices.find(machine, visible, env)) == pins


def test_amd_gpus_are_counted_as_rocm_does(machine, two_sockets):
    two_sockets()
    told = [
        "simd_count 0\nlocation_id 0",
        f"simd_count 9\nlocation_id {0xB300}",
        f"simd_count 9\nlocation_id {0x1700}",
    ]
    machine.put({f"/sys/class/kfd/kfd/topology/nodes/{at}/properties": text for at, text in enumerate(told)})
    assert devices.find(machine, ["0", "1"], {}) == [Gpu("0", SLOTS[1]), Gpu("1", SLOTS[0])]


def test_a_rank_runs_on_its_cores_and_prefers_its_memory_while_the_launcher_stays_free(supervisors, job):
    cores = sorted(os.sched_getaffinity(0))
    show = "import os; print(sorted(os.sched_getaffinity(0)), open('/proc/self/numa_maps').read().split()[1])"
    code = f"exec({show!r}); subprocess.run(['env', 'LOCAL_RANK=1', sys.executable, '-c', {show!r}])"
    output = supervisors.start(job(code, env={"HOSTPREP_PINS": f"0:{cores[0]} 0:{cores[-1]}"})).wait().output
    assert f"{cores} default\n[{cores[-1]}] prefer:0\n" in output


def test_only_new_kernel_lines_about_this_jobs_gpus_and_processes_count(machine):
    ours = [
        "NVRM: Xid (PCI:0000:17:00): 79, GPU has fallen off the bus.",
        "Out of memory: Killed process 7 (python)",
    ]
    others = [
        "NVRM: Xid (PCI:0000:b3:00): 48, an error",
        "Out of memory: Killed process 8 (firefox)",
        "eth0: up",
    ]
    machine.put({"/dev/kmsg": f"3,1,1,-;{ours[0]}\n"})
    watch = KernelWatch(machine, Clock())
    with machine.path("/dev/kmsg").open("a") as log:
        log.writelines(f"3,2,2,-;{line}\n" for line in (*others, *ours))
    watch.close()
    assert watch.lines_since(0, {7}, [SLOTS[0]]) == ours
    assert watch.lines_since(time.monotonic(), {7}, [SLOTS[0]]) == []


def test_a_conda_prefix_is_activated(tmp_path, supervisors, job):
    prefix = tmp_path / "my env"
    files = {
        "conda-meta/state": '{"env_vars": {"A": "1"}}',
        "etc/conda/activate.d/cuda.sh": 'export B="$CONDA_PREFIX"',
    }
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(text)
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to(sys.executable)
    spec = job(command=["sh", "-c", 'echo "$A $B"'], python=str(prefix / "bin/python"))
    assert f"1 {prefix}\n" in supervisors.start(spec).wait().output
