"""Which GPUs a job has, where its ranks are pinned, and what the kernel's log says of them."""

import json
import os
import shlex
import sys
import time

import pytest

from hostprep.node.supervisor import devices
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.devices import Gpu
from hostprep.node.supervisor.kernel_watch import KernelWatch
from hostprep.runtime.pinning import node_of_rank
from hostprep.runtime.startup import TOPOLOGY_VARIABLE

SLOTS = ["0000:17:00.0", "0000:b3:00.0"]
ALIKE, AMD = ("H100", "H100"), ()
CUDA_HAS_BEGUN = "sys.modules['torch.cuda'] = type('', (), {'is_initialized': lambda: True})"


@pytest.fixture
def two_sockets(machine, monkeypatch):
    for node, (slot, cores) in enumerate(zip(SLOTS, ("0-1,4", "2-3,5"), strict=True)):
        machine.put({f"/sys/bus/pci/devices/{slot}/numa_node": f"{node}\n"})
        machine.put({f"/sys/devices/system/node/node{node}/cpulist": f"{cores}\n"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5)))

    def cards(*names):
        gpus = [{"address": SLOTS[at], "name": name, "uuid": f"GPU-{at}abc"} for at, name in enumerate(names)]
        monkeypatch.setattr(devices.nvml, "reading", lambda _: {"gpus": gpus})
        told = [
            "simd_count 0\nlocation_id 0",
            *(f"simd_count 9\nlocation_id {at}" for at in (0xB300, 0x1700)),
        ]
        for at, text in enumerate([] if names else told):
            machine.put({f"/sys/class/kfd/kfd/topology/nodes/{at}/properties": text})

    return cards


@pytest.mark.parametrize(
    ("cards", "env", "node"),
    [
        (ALIKE, "LOCAL_RANK=1", "1"),
        (ALIKE, "", None),
        (ALIKE, "CUDA_VISIBLE_DEVICES=1", "1"),
        (ALIKE, "CUDA_VISIBLE_DEVICES=0 LOCAL_RANK=1", "0"),
        (ALIKE, "CUDA_VISIBLE_DEVICES=GPU-1a,0 LOCAL_RANK=0", "1"),
        (ALIKE, "CUDA_VISIBLE_DEVICES=MIG-77", None),
        (ALIKE, "CUDA_VISIBLE_DEVICES= LOCAL_RANK=0", None),
        (ALIKE, "HIP_VISIBLE_DEVICES=1 LOCAL_RANK=0", "0"),
        (ALIKE, "LOCAL_RANK=0 WORLD_SIZE=1", None),
        (ALIKE, "LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1", "0"),
        (("T4", "H100"), "LOCAL_RANK=1", None),
        (("T4", "H100"), "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID", "1"),
        (AMD, "LOCAL_RANK=0", "1"),
        (AMD, "HIP_VISIBLE_DEVICES=1", "0"),
        (AMD, "CUDA_VISIBLE_DEVICES=1", "0"),
        (AMD, "ROCR_VISIBLE_DEVICES=1,0 HIP_VISIBLE_DEVICES=1", "1"),
        (AMD, "GPU_DEVICE_ORDINAL=1 LOCAL_RANK=0", None),
    ],
)
def test_each_rank_gets_the_node_of_the_gpu_that_it_sees_or_none_is_guessed(
    machine, two_sockets, cards, env, node
):
    two_sockets(*cards)
    topology = devices.topology(machine)
    assert topology["cores"] == {"0": [0, 1, 4], "1": [2, 3]}
    assert node_of_rank(topology, dict(pair.split("=") for pair in env.split())) == node


def test_one_socket_leaves_no_choice(machine, two_sockets, monkeypatch):
    two_sockets(*ALIKE)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert devices.topology(machine) is None


def test_amd_gpus_are_counted_as_rocm_does(machine, two_sockets):
    two_sockets(*AMD)
    assert devices.find(machine, ["0", "1"], {}) == [Gpu("0", SLOTS[1]), Gpu("1", SLOTS[0])]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot be divided")
def test_a_process_follows_its_own_choice_of_gpus_while_the_launcher_stays_free(supervisors, job):
    cores = sorted(os.sched_getaffinity(0))
    # The kernel reads "00" as node 0 too, which is all that this machine may have.
    cards = [{"uuid": "", "node": node} for node in ("0", "0", "00", "00")]
    topology = {"cards": cards, "cores": {"0": cores[:1], "00": cores[-1:]}, "allowed": cores}
    env = {TOPOLOGY_VARIABLE: json.dumps(topology | {"is_amd": False, "are_alike": True})}
    show = "print(sorted(os.sched_getaffinity(0)), open('/proc/self/numa_maps').read().split()[1])"
    first, last, free = f"{cores[:1]} prefer:0", f"{cores[-1:]} prefer:0", f"{cores} default"
    cases = [
        ("", "pass", free),
        ("LOCAL_RANK=1", "pass", first),
        ("LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=2,3", "pass", last),
        ("LOCAL_RANK=1", "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'", last),
        ("CUDA_VISIBLE_DEVICES=3", "del os.environ['CUDA_VISIBLE_DEVICES']", free),
        ("LOCAL_RANK=1", f"{CUDA_HAS_BEGUN}; os.environ['CUDA_VISIBLE_DEVICES'] = '3'", first),
    ]
    lines = [
        f"{given} {shlex.join([sys.executable, '-c', f'import os, sys; {begins}; {show}'])}"
        for given, begins, _ in cases
    ]
    output = supervisors.start(job(command=["sh", "-c", "\n".join(lines)], env=env)).wait().output
    assert [line for line in output.splitlines() if line.startswith("[")] == [seen for *_, seen in cases]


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
