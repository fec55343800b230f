"""The software between the GPUs and a job."""

import pytest

from tests.node.checks.conftest import findings, problems

LIBRARY = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so."
DOCKER = {"/usr/bin/dockerd": "", "/usr/bin/nvidia-ctk": ""}


@pytest.mark.parametrize(
    ("files", "sections", "expected"),
    [
        (DOCKER, {}, {}),
        ({"/usr/bin/dockerd": ""}, {}, {"stack.containers": "warn"}),
        (DOCKER | {"/etc/cdi/nvidia.yaml": "libcuda.so.570.1.2"}, {}, {"stack.containers": "fail"}),
        ({}, {"nvidia_module": "570.86.10"}, {"stack.versions": "fail"}),
        ({}, {"has_nvswitch": True}, {"stack.fabric": "fail"}),
        ({"/proc/9/comm": "nv-fabricmanage"}, {"has_nvswitch": True}, {}),
        ({}, {"kernels": {"running": "6.8", "newest": "6.9", "newest_has": []}}, {"stack.next_boot": "warn"}),
        (
            {},
            {"installed": {"nvidia-dkms-580": "1"}, "refuses_own_modules": True},
            {"stack.secure_boot": "fail"},
        ),
        ({}, {"torch_builds": {"a": {"version": "2.9", "cuda": "13.0", "hip": None}}}, {}),
        ({}, {"torch_builds": {"a": {"version": "2.9", "cuda": None, "hip": None}}}, {"stack.torch": "fail"}),
        (
            {f"{LIBRARY}570.86.10": ""},
            {
                "nvidia_module": "570.86.10",
                "torch_builds": {"a": {"version": "2.9", "cuda": "13.0", "hip": None}},
            },
            {"stack.torch": "fail"},
        ),
    ],
)
def test_a_part_that_does_not_suit_the_driver_shows_in_its_own_check(
    machine, gpus, files, sections, expected
):
    gpus("healthy")
    machine.put({f"{LIBRARY}580.65.06": ""} | files)
    machine.sections |= sections
    assert problems(findings(machine), "stack.") == expected


def test_gpudirect_storage_is_missed_only_where_it_is_wanted(machine):
    assert [findings(machine, text)["stack.gds"].status for text in ("", "driver: {gds: true}")] == [
        "skip",
        "warn",
    ]
