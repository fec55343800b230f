"""The compiler and the CUDA toolkit that a job brings to its node."""

from dataclasses import replace

import pytest

from hostprep.config.catalog import Catalog
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.jobs.targets.systemd.starting import job_part
from hostprep.provision import torch_cuda
from hostprep.provision.host import Intent
from hostprep.provision.planner import plan_host
from tests.provision.plans import notes, wanted
from tests.stand_ins.apt_machine import AptMachine
from tests.stand_ins.archive import mirrors
from tests.stand_ins.hardware import MACHINES
from tests.stand_ins.packages import Package

PINNED = "deepspeed: zero2\nrequirements: [torch==2.6.0]"
TORCH = "/opt/venv/lib/python3.12/site-packages/torch/version.py"


@pytest.mark.parametrize(
    ("lines", "cuda"),
    [
        ("torch==2.6.0", "12.4"),
        ("Torch == 2.0.1 ; python_version < '3.12'", "11.7"),
        ("torch==2.10.*", "12.8"),
        ("torch==2.11.0", "13.0"),
        ("torch>=2.4,<2.11", "12.8"),
        ("torch<2.7.1", "12.6"),
        ("torch~=2.4.0", "12.1"),
        ("torch\ntorchvision==0.21.0", "12.4"),
        ("torch==2.11.0+cu126", "12.6"),
        ("--extra-index-url https://download.pytorch.org/whl/cu118\ntorch==2.6.0", "11.8"),
        ("pip install 'torch==2.5.1' numpy", "12.4"),
        ("torch>=2.4\ntorchao==0.9\npytorch-lightning==2.2\nvector-quantize-torch==1.14", None),
        ("torch~=2.4", None),
        ("torch==2.*", None),
    ],
)
def test_the_cuda_of_the_torch_that_pip_would_take(lines, cuda):
    assert torch_cuda.of_requirements(lines.splitlines(), Catalog.model_validate({})) == cuda


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """With a driver, and NVIDIA's repository for Ubuntu 24.04, which starts at CUDA 12.5."""
    more = [Package("cuda-toolkit-12-5", "12.5.1-1")]
    machine = AptMachine(tmp_path_factory.mktemp("node"), MACHINES["2xH100"], more=more)
    machine.carry_out()
    machine.load_driver()
    machine.settled("driver: {cuda_toolkit: true}")
    machine.put({"/opt/venv/bin/python": "", TORCH: "cuda: Optional[str] = '12.8'"})
    return machine


@pytest.fixture
def planned(node, tmp_path):
    def plan(job, settings="", command="start", nvcc=None, **deployed):
        (tmp_path / "train.py").touch()
        (tmp_path / "job.yaml").write_text(f"name: demo\nscript: train.py\n{job}")
        deployment = Deployment(load_job(tmp_path / "job.yaml"), b"", b"", command, "token", **deployed)
        parts = [job_part(deployment, ["node1"], [])]
        compilers = [f"/usr/local/{name}/bin/nvcc" for name in ("cuda", f"cuda-{nvcc}")] if nvcc else []
        node.put(dict.fromkeys(compilers, ""))
        host = node.host(f"catalog: {mirrors(f'file:{node.root}/mirror')}\n{settings}", parts)
        for path in compilers:
            node.path(path).unlink()
        return plan_host(replace(host, intent=Intent("this-run")), parts)

    return plan


def toolkits(plan):
    assert wanted(plan, "unit"), plan.notes
    return [name.removeprefix("cuda-toolkit-") for name in wanted(plan, "package") if "cuda" in name]


@pytest.mark.parametrize(
    ("job", "options", "brought"),
    [
        (PINNED, {}, ["12-5"]),
        (PINNED, {"command": "apply", "nvcc": "13.0"}, ["12-5"]),
        (PINNED, {"nvcc": "12.6"}, []),
        (PINNED, {"settings": "driver: {cuda_toolkit: 12.8}"}, ["12-8"]),
        (PINNED, {"settings": "driver: {cuda_toolkit: 13.0}"}, ["12-5"]),
        (PINNED, {"settings": "driver: {cuda_toolkit: false}"}, []),
        ("deepspeed: zero2", {"nvcc": "12.8"}, ["13-0"]),
        ("deepspeed: zero2\npython: /opt/venv", {"nvcc": "13.0"}, ["12-8"]),
        ("deepspeed: zero2\nsetup: [pip install torch==2.8.0]", {}, ["12-8"]),
        ("requirements: [torch==2.6.0]", {}, []),
        ("requirements: [torch==2.6.0]", {"settings": "driver: {cuda_toolkit: true}"}, ["12-5"]),
    ],
)
def test_the_toolkit_suits_the_jobs_torch(planned, job, options, brought):
    assert toolkits(planned(job, **options)) == brought


def test_a_built_environment_tells_the_torch_that_another_package_has_pinned(planned):
    job = "deepspeed: zero2\nrequirements: [vllm==0.8.5]"
    (folder,) = wanted(planned(job), "environment")
    assert toolkits(planned(job, nvcc="13.0", locks={folder: "torch==2.6.0\nvllm==0.8.5\n"})) == ["12-5"]


def test_a_toolkit_that_is_not_offered_is_named(planned):
    job = "deepspeed: zero2\nrequirements: [torch==2.0.1]"
    assert "apt offers no cuda-toolkit-11-7" in notes(planned(job), "error")["job demo"]
    beside_another = planned(job, nvcc="13.0")
    assert "apt offers no cuda-toolkit-11-7" in notes(beside_another, "warning")["CUDA toolkit"]
    assert toolkits(beside_another) == []


@pytest.mark.parametrize(
    ("job", "settings", "brought"),
    [
        ("python: /opt/venv", "", {"build-essential", "python3-dev"}),
        ("deepspeed: zero2\nenv: {CUDA_VISIBLE_DEVICES: ''}", "", {"build-essential", "python3-dev"}),
        ("env: {CUDA_VISIBLE_DEVICES: ''}", "", set()),
        ("", "packages: {skip: build-essential}", {"python3-dev"}),
    ],
)
def test_a_job_that_may_compile_brings_gcc_and_pythons_headers(planned, job, settings, brought):
    packages = wanted(planned(job, settings), "package")
    assert "python3-psutil" in packages
    assert packages.keys() & {"build-essential", "python3-dev"} == brought
