"""Each NVIDIA GPU's health and links, through the real pynvml on a stand-in library."""

import pytest

from hostprep.node.probe import nvml
from tests.node.checks.conftest import findings, problems

ALWAYS = {"gpu.persistence": "warn"}


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        *((mode, {}) for mode in ("healthy", "geforce", "mig", "idle")),
        ("recovery", {"gpu.recovery": "fail"}),
        ("ecc", {"gpu.ecc": "fail"}),
        ("remap", {"gpu.memory": "fail"}),
        ("remap-failed", {"gpu.memory": "fail"}),
        ("brake", {"gpu.slowdown": "fail"}),
        ("hot", {"gpu.temperature": "fail"}),
        ("hot-memory", {"gpu.temperature": "fail"}),
        ("narrow", {"gpu.pcie": "fail"}),
        ("replays", {"gpu.pcie": "warn"}),
        ("nvlink", {"gpu.nvlink": "fail"}),
        ("fabric", {"gpu.fabric": "fail"}),
        ("route", {"gpu.fabric": "fail"}),
        ("small-bar", {"gpu.bar": "warn"}),
        ("leftover", {"gpu.leftovers": "warn"}),
        ("no-permission", {"gpu.ecc": "unknown"}),
        ("needs-reset", {"gpu.ecc": "unknown", "gpu.responds": "fail"}),
    ],
)
def test_a_fault_shows_in_its_own_check_and_names_the_gpu(machine, gpus, mode, expected):
    gpus(mode)
    machine.put({"/proc/4242/stat": "4242 (python) S 1 0", "/proc/4242/comm": "python"})
    found = findings(machine)
    assert problems(found, "gpu.") == ALWAYS | expected
    assert all(found[name].evidence[0].startswith("GPU 1") for name in expected)


def test_what_a_geforce_lacks_is_skipped_rather_than_passed(machine, gpus):
    gpus("geforce")
    found = findings(machine)
    assert {found[f"gpu.{name}"].status for name in ("ecc", "memory", "nvlink", "fabric", "recovery")} == {
        "skip"
    }


def test_a_call_that_hangs_is_a_finding_and_nothing_else_passes_on_its_word(machine, gpus, monkeypatch):
    gpus("hang-later")
    nvml.reading(machine)  # it is kept, so only the call that hangs meets the short deadline
    monkeypatch.setattr(nvml, "DEADLINE", 0.1)
    found = findings(machine)
    assert found["gpu.responds"].status == "fail"
    assert {name for name, v in found.items() if name.startswith("gpu.") and v.status != "unknown"} == {
        "gpu.driver",
        "gpu.count",
        "gpu.responds",
    }
