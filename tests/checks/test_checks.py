import pytest

from hostprep.checks import CHECKS, run_checks
from hostprep.checks.site import Site
from hostprep.node.snapshot import Snapshot
from tests.checks.conftest import findings

GIB = 2**30


@pytest.mark.parametrize(
    ("mode", "driver", "count", "said"),
    [
        ("healthy", "pass", "pass", "NVML sees 2 of the 2 GPUs"),
        ("lost", "pass", "fail", "NVML sees 1 of the 2 GPUs"),
        ("mismatch", "fail", "unknown", "upgraded under its loaded module"),
        ("unloaded", "fail", "unknown", "installed but not loaded"),
        ("hang", "fail", "unknown", "does not answer"),
        ("crash", "unknown", "unknown", "could not look"),
    ],
)
def test_the_bus_against_nvml(machine, gpus, mode, driver, count, said):
    gpus(mode)
    found = findings(machine)
    assert (found["gpu.driver"].status, found["gpu.count"].status) == (driver, count)
    assert said in found["gpu.driver"].summary + found["gpu.count"].summary


def test_a_gpu_that_nvml_does_not_list_is_named_unless_a_vm_has_it(machine, gpus):
    gpus("healthy")
    machine.add_gpus(1, driver="vfio-pci")
    assert findings(machine)["gpu.count"].status == "pass"
    machine.add_gpus(1)
    assert findings(machine)["gpu.count"].evidence == ["0000:04:00.0: device 0x2330, driver none"]


def test_no_gpu_is_a_skip_and_nouveau_a_failure(machine):
    assert findings(machine)["gpu.driver"].status == "skip"
    machine.add_gpus(1, driver="nouveau")
    assert "nouveau holds" in findings(machine)["gpu.driver"].summary


def test_nothing_passes_that_could_not_be_looked_at():
    assert {name: v.status for name, v in run_checks(Snapshot({}, {}), Site()).items()} == dict.fromkeys(
        CHECKS, "unknown"
    )


@pytest.mark.parametrize(
    ("size", "free", "free_inodes", "status"),
    [
        (100, 50, 500, "pass"),
        (100, 8, 500, "warn"),
        (100, 2, 500, "fail"),
        (30_000, 600, 500, "pass"),
        (100, 50, 1, "fail"),
    ],
)
def test_disk_space(machine, size, free, free_inodes, status):
    usage = {"size": size * GIB, "free": free * GIB, "inodes": 1000, "free_inodes": free_inodes}
    machine.sections["space"] = {"/data": usage}
    assert findings(machine)["disk.space"].status == status


@pytest.mark.parametrize(
    ("unit", "status"), [("motd-news.service", "warn"), ("nvidia-fabricmanager.service", "fail")]
)
def test_a_failed_unit_comes_with_its_command(machine, unit, status):
    machine.sections["failed_units"] = [unit]
    verdict = findings(machine)["units.failed"]
    assert (verdict.status, verdict.remedy.split()[-1]) == (status, unit)
