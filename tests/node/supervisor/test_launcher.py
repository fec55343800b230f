"""What a node adds to a launch: threads for an offloaded optimizer, a CUDA toolkit, a container's GPUs."""

import json
import os
from dataclasses import replace

import pytest

from hostprep.jobs.file.loading import load_job
from hostprep.jobs.launch.spec import Placement, job_spec
from hostprep.node.supervisor import container, devices
from hostprep.node.supervisor.launcher import ColdLauncher

SLOTS = [f"0000:{bus:02x}:00.0" for bus in range(1, 9)]
FILES = {
    "train.py": "",
    "offload.json": '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}',
    "ds.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {offload_optimizer_device: cpu}",
    "fsdp.yaml": "distributed_type: FSDP\nfsdp_config: {fsdp_offload_params: true}",
}


@pytest.fixture
def added(machine, tmp_path, monkeypatch):
    """For a job file, on two sockets with four GPUs, 32 cores and 64 threads each."""
    for cpu in range(128):
        siblings = f"{cpu % 64},{cpu % 64 + 64}"
        machine.put({f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings})
    for node, cpus in enumerate(("0-31,64-95", "32-63,96-127")):
        machine.put({f"/sys/devices/system/node/node{node}/cpulist": cpus})
    machine.put({f"/sys/bus/pci/devices/{slot}/numa_node": str(at // 4) for at, slot in enumerate(SLOTS)})
    cards = [{"address": slot, "name": "H100", "uuid": f"GPU-{slot}"} for slot in SLOTS]
    monkeypatch.setattr(devices.nvml, "reading", lambda _: {"gpus": cards})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))

    def variables(text, **inherited):
        for name, content in (FILES | {"job.yaml": f"name: demo\n{text}"}).items():
            (tmp_path / name).write_text(content)
        python, state_dir = f"{tmp_path}/env/bin/python", f"{tmp_path}/state"
        placement = Placement(["a"], 0, "127.0.0.1", list("01234567"), python, "/work", "/out", state_dir)
        spec = job_spec(load_job(tmp_path / "job.yaml"), placement)
        env, gpus = {"PATH": "/nowhere"} | inherited | spec.env, devices.find(machine, spec.gpus, {})
        return env | ColdLauncher(spec).suited_to_node(machine, spec, gpus, env)

    return variables


@pytest.mark.parametrize(
    ("text", "threads"),
    [
        ("deepspeed: zero2-offload", "8"),
        ("deepspeed: offload.json\nlauncher: torchrun", "8"),
        ("accelerate: ds.yaml", "8"),
        ("accelerate: fsdp.yaml", "8"),
        ("args: [--deepspeed=offload.json]", "8"),
        ("deepspeed: zero3-offload\nprocesses: 2", "16"),
        ("deepspeed: zero3-offload\nprocesses: 2\npin: false", "32"),
        ("deepspeed: zero3-offload\nenv: {OMP_NUM_THREADS: 3}", "3"),
        ("deepspeed: zero3", None),
    ],
)
def test_ranks_with_an_offloaded_optimizer_share_the_physical_cores(added, text, threads):
    assert added(f"script: train.py\n{text}").get("OMP_NUM_THREADS") == threads


def test_a_quota_and_the_users_own_shell_limit_the_threads(added, machine):
    text = "command: [deepspeed, train.py, --deepspeed, offload.json]"
    assert added(text, OMP_NUM_THREADS="5")["OMP_NUM_THREADS"] == "5"
    machine.put({"/proc/self/cgroup": "0::/rented/job", "/sys/fs/cgroup/rented/cpu.max": "1600000 100000"})
    machine.put({"/sys/fs/cgroup/rented/job/cpu.max": "max 100000"})
    assert added(text)["OMP_NUM_THREADS"] == "2"


def test_a_launched_job_gets_its_threads(supervisors, job, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command, env = ["sh", "-c", "echo threads=$OMP_NUM_THREADS"], {"HOSTPREP_PROCESSES": "4096"}
    run = supervisors.start(job(command=command, env=env, offloads_optimizer=True)).wait()
    assert "threads=1\n" in run.output


def test_a_job_compiles_with_the_toolkit_of_its_torch(added, machine, tmp_path):
    def install_torch(prefix, cuda):
        version = tmp_path / prefix / "lib/python3.12/site-packages/torch/version.py"
        version.parent.mkdir(parents=True)
        version.write_text(f"__version__ = '2'\ncuda: Optional[str] = {cuda!r}\n")

    machine.put({f"/usr/local/cuda-{release}/bin/nvcc": "" for release in ("12.5", "12.9", "13.0")})
    install_torch("env", "12.4")
    assert added("script: train.py")["CUDA_HOME"] == "/usr/local/cuda-12.5"
    assert added("script: train.py\nenv: {CUDA_HOME: /mine}")["CUDA_HOME"] == "/mine"
    (tmp_path / "nvcc").touch(0o755)
    assert "CUDA_HOME" not in added("script: train.py", PATH=str(tmp_path))
    install_torch("state/setup-env", "11.8")
    assert "CUDA_HOME" not in added("script: train.py")


# moby's `docker info` has CDISpecDirs from 25 on, and leaves it empty while the feature is off.
@pytest.mark.parametrize(
    ("info", "option"),
    [
        ({"ServerVersion": "20.10.24+dfsg1"}, "--gpus=all"),
        ({"ServerVersion": "26.1.5+dfsg1", "CDISpecDirs": []}, "--gpus=all"),
        ({"ServerVersion": "28.2.2", "CDISpecDirs": ["/opt/cdi"]}, "--gpus=all"),
        (
            {"ServerVersion": "28.2.2", "CDISpecDirs": ["/etc/cdi", "/var/run/cdi"]},
            "--device=nvidia.com/gpu=all",
        ),
        (None, "--gpus=all"),
    ],
)
def test_a_container_gets_cdi_devices_only_from_a_docker_that_knows_them(
    machine, job, tmp_path, monkeypatch, info, option
):
    (tmp_path / "docker").write_text(f"#!/bin/sh\necho '{json.dumps(info) if info else 'no daemon'}'\n")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    machine.put({"/var/run/cdi/nvidia.yaml": ""})
    spec = replace(job(image="torch", gpus=["0"]), state_dir=str(tmp_path))
    argv, _ = container.command(spec, {"OMP_NUM_THREADS": "8"}, machine)
    assert [word for word in argv if word.startswith(("--gpus", "--device"))] == [option]
    assert "--env=OMP_NUM_THREADS" in argv
