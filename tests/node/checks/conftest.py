import pynvml
import pytest

from hostprep.node.checks.registry import STATES, run_checks
from hostprep.protocol.snapshot import ProbeRequest
from tests.stand_ins.archive import nvml_library
from tests.stand_ins.machine import configuration


def findings(machine, settings=""):
    return run_checks(
        machine.snapshot(ProbeRequest(STATES, health=True)), configuration(settings).check_policy
    )


def problems(found, prefix=""):
    told = ("fail", "warn", "unknown")
    return {name: v.status for name, v in found.items() if v.status in told and name.startswith(prefix)}


@pytest.fixture
def gpus(machine, monkeypatch):
    """The real pynvml, in the probe's own child process, on a stand-in library with two GPUs."""
    machine.put({"/libnvidia-ml.so.1": nvml_library()})
    load = pynvml.CDLL
    monkeypatch.setattr(pynvml, "CDLL", lambda _: load(str(machine.path("/libnvidia-ml.so.1"))))
    monkeypatch.setattr("hostprep.node.probe.nvml.DEADLINE", 3.0)
    del machine.sections["nvml"]
    machine.add_gpus(2, driver="nvidia")
    return lambda mode: monkeypatch.setenv("STAND_IN_NVML", mode)
