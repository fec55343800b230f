import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stand_in_nvml(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).parents[1] / "stand_ins/nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def gpus(machine, stand_in_nvml, monkeypatch):
    """The real pynvml, in the probe's own child process, on a stand-in library with two GPUs."""
    import pynvml

    load = pynvml.CDLL
    monkeypatch.setattr(pynvml, "CDLL", lambda _: load(str(stand_in_nvml)))
    monkeypatch.setattr("hostprep.node.probe.nvml.DEADLINE", 3.0)
    del machine.sections["nvml"]
    machine.add_gpus(2, driver="nvidia")
    return lambda mode: monkeypatch.setenv("STAND_IN_NVML", mode)
