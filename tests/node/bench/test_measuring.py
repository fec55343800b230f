import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from hostprep.errors import HostprepError
from hostprep.node.bench import measuring
from hostprep.protocol.bench import BenchRequest
from tests.stand_ins.archive import nvml_library

# A stand-in for torch on two GPUs, of which the second is sick: it speaks the workers' lines.
SICK_GPUS = """#!%s
import json, sys, time
def tell(**fields): print("hostprep-bench", json.dumps(fields), flush=True)
tell(device="GPU X", count=2, torch="2", matrix_type="bfloat16")
if json.loads(sys.argv[-1])["tests"] == ["peer_copy"]:
    tell(doing="the copy from GPU 0 to GPU 1", test="peer_copy")
    time.sleep(600)
tell(test="matmul", label="GPU 0", value=700)
tell(test="matmul", label="GPU 1", error="its product differs from the CPU's", is_wrong=True)
"""


def by_id(done):
    (host,) = json.loads(done.stdout)["hosts"]
    return {found["id"].removeprefix("bench."): found for found in host["findings"]}


@pytest.mark.training
def test_without_a_gpu_it_runs_on_the_cpu_and_says_so_and_leaves_nothing(hostprep):
    (hostprep.folder / "hostprep.yaml").write_text(f"training: {{root: {hostprep.folder}}}")
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPROFILEIMPORTTIME": "1"}
    done = hostprep("bench", "--seconds", "0.2", "--save", "run.json", "--json", env=env)
    found = by_id(done)
    assert "on the CPU over gloo" in found["allreduce"]["summary"]
    assert {test for test in found if found[test]["status"] == "skip"} == {
        "host_copy",
        "peer_copy",
        "network",
    }
    assert found["disk_read"]["status"] == ("pass" if shutil.which("fio") else "unknown")
    assert sorted(os.listdir(hostprep.folder)) == ["hostprep.yaml", "run.json"]
    assert " ansible\n" not in done.stderr


@pytest.mark.slow
def test_a_hang_and_a_wrong_result_fail_and_what_was_measured_is_kept(machine, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(SICK_GPUS % sys.executable)
    (tmp_path / "bin/python").chmod(0o755)
    machine.add_gpus(2, driver="nvidia")
    monkeypatch.setattr(measuring, "_START_SECONDS", 3)
    monkeypatch.setattr(measuring, "_GPU_SECONDS", 0)
    results = measuring.measure(machine, BenchRequest(["matmul", "peer_copy"], 0, str(tmp_path)))
    assert results["values"] == {"matmul": {"GPU 0": 700}}
    assert {test: (told["status"], told["evidence"]) for test, told in results["troubles"].items()} == {
        "matmul": ("fail", ["GPU 1: its product differs from the CPU's"]),
        "peer_copy": ("fail", ["the copy from GPU 0 to GPU 1 hung"]),
    }


@pytest.mark.training
def test_a_node_whose_torch_cannot_use_its_gpus_does_not_pass_on_its_cpu(machine):
    machine.add_gpus(2, driver="nvidia")
    results = measuring.measure(
        machine, BenchRequest(["matmul"], 0.1, sys.executable, env={"CUDA_VISIBLE_DEVICES": "99"})
    )
    assert (results["values"], results["troubles"]["matmul"]["status"]) == ({}, "unknown")
    assert "cannot use it" in results["troubles"]["matmul"]["evidence"][0]


def test_busy_gpus_are_refused_without_root_too(machine, monkeypatch):
    import pynvml

    machine.put({"/libnvidia-ml.so.1": nvml_library()})
    load = pynvml.CDLL
    monkeypatch.setattr(pynvml, "CDLL", lambda _: load(str(machine.path("/libnvidia-ml.so.1"))))
    monkeypatch.setenv("STAND_IN_NVML", "leftover")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(HostprepError, match="it is busy with pid 4242"):
        measuring.measure(machine, BenchRequest(["matmul"], 0.1))


@pytest.mark.training
def test_the_checks_notice_a_wrong_product_and_a_wrong_copy(monkeypatch):
    import torch

    from hostprep.runtime import bench

    cpu = torch.device("cpu")
    assert min(bench.host_copy(cpu, 0), bench.peer_copy(cpu, [cpu], 0)) > 0
    monkeypatch.setattr(torch, "matmul", lambda left, right, out: out.copy_(left @ right.T))
    with pytest.raises(bench.WrongResultError):
        bench.matmul(cpu, 0)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_, **__: None)
    with pytest.raises(bench.WrongResultError):
        bench.memory(cpu, 0)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--only", "matmull"], "Did you mean 'matmul'"),
        (["--save", "notes.txt"], "is there, and is not a run of bench"),
        (["--save", "nowhere/run.json"], "there is no folder"),
        (["--compare", "notes.txt"], "is not a run of bench"),
        (["--compare", "newer.json"], "Upgrade hostprep"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(hostprep, flags, complaint):
    (hostprep.folder / "notes.txt").write_text('{"version": 1, "hosts": [{"name": "a"}]}')
    (hostprep.folder / "newer.json").write_text('{"version": 2}')
    assert complaint in hostprep("bench", *flags, status=2).stderr


def test_gpus_are_counted_in_a_sandbox_that_hides_the_bus(machine, monkeypatch):
    shutil.rmtree(machine.path("/sys/bus/pci"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(measuring.nvml, "reading", lambda _: {"gpus": [{}, {}]})
    assert measuring._gpu_count(machine, SimpleNamespace(env={})) == 2


def test_a_program_that_is_no_python_is_named(hostprep):
    assert (
        "ended without running anything"
        in hostprep("bench", "--only=matmul", "--python=/bin/true", status=1).stdout
    )
