"""Each GPU's health: NVIDIA's through the real pynvml on a stand-in library, AMD's from a stand-in /sys."""

from types import SimpleNamespace

import pytest

from hostprep.checks.start_gate import health
from tests.checks.conftest import findings, problems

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


def test_a_call_that_hangs_is_a_finding_and_nothing_else_passes_on_its_word(machine, gpus):
    gpus("hang-later")
    found = findings(machine)
    assert found["gpu.responds"].status == "fail"
    assert {name for name, v in found.items() if name.startswith("gpu.") and v.status != "unknown"} == {
        "gpu.driver",
        "gpu.count",
        "gpu.responds",
    }


def test_a_site_changes_a_threshold_silences_a_check_and_says_how_many_gpus(machine, gpus):
    gpus("replays")
    found = findings(machine, "doctor: {thresholds: {gpu.pcie.replays: 6000}, silence: gpu.pers*, gpus: 8}")
    assert problems(found, "gpu.") == {"gpu.count": "fail"}
    assert found["gpu.persistence"].summary == "silenced (warn: 2 GPUs: persistence mode is off)"


@pytest.mark.parametrize(
    ("mode", "taken", "site", "held_by"),
    [
        ("remap", ["0", "1"], {}, ["gpu.memory"]),
        ("remap", ["0"], {}, []),
        ("remap", ["1"], {"silence": ["gpu.memory"]}, []),
        ("brake", ["1"], {}, []),
        ("lost", ["0"], {}, []),
        ("lost", ["0", "1"], {}, ["gpu.count", "gpu.responds"]),
    ],
)
def test_the_start_gate_minds_the_jobs_own_gpus(machine, gpus, mode, taken, site, held_by):
    gpus(mode)
    spec = SimpleNamespace(gpus=taken, site=site)
    assert [obstacle.check for obstacle in health(machine, spec)] == held_by


AMD = {
    "ras/umc_err_count": "ue: 0\nce: 7",
    "hwmon/hwmon1/temp2_input": "60000",
    "hwmon/hwmon1/temp2_crit": "100000",
    "hwmon/hwmon1/temp2_label": "junction",
    "current_link_width": "16",
    "max_link_width": "16",
}


@pytest.mark.parametrize(
    ("changed", "usable", "expected"),
    [
        ({}, 2, {}),
        ({}, 1, {"amd.count": "fail"}),
        ({"ras/umc_err_count": "ue: 2\nce: 0"}, 2, {"amd.ras": "fail"}),
        ({"hwmon/hwmon1/temp2_input": "97000"}, 2, {"amd.temperature": "warn"}),
        ({"hwmon/hwmon1/temp2_input": "?"}, 2, {"amd.temperature": "unknown"}),
        ({"current_link_width": "4"}, 2, {"amd.links": "warn"}),
    ],
)
def test_amd(machine, changed, usable, expected):
    machine.add_gpus(2, vendor="0x1002", driver="amdgpu")
    for slot, files in ((1, AMD), (2, AMD | changed)):
        machine.put({f"/sys/bus/pci/devices/0000:0{slot}:00.0/{name}": text for name, text in files.items()})
    machine.put({f"/sys/class/kfd/kfd/topology/nodes/{node}/gpu_id": str(node) for node in range(usable + 1)})
    assert problems(findings(machine), ("amd.", "gpu.")) == expected
