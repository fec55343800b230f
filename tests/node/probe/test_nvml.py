"""The probe's NVML, held against pynvml, which the probe itself imports only in a child."""

import pynvml
import pytest

from hostprep.node.probe import gpu_health, nvml
from hostprep.protocol.snapshot import ProbeRequest
from tests.node.checks.conftest import gpus  # noqa: F401

NUMBERS = {
    "NVML_ERROR_DRIVER_NOT_LOADED": nvml.DRIVER_NOT_LOADED,
    "NVML_ERROR_LIBRARY_NOT_FOUND": nvml.LIBRARY_NOT_FOUND,
    "NVML_ERROR_NO_PERMISSION": nvml.NO_PERMISSION,
    "NVML_ERROR_LIB_RM_VERSION_MISMATCH": nvml.VERSION_MISMATCH,
    "NVML_ERROR_NOT_SUPPORTED": gpu_health._NOT_SUPPORTED,
    "NVML_ERROR_INVALID_ARGUMENT": gpu_health._INVALID_ARGUMENT,
    "NVML_ERROR_FUNCTION_NOT_FOUND": gpu_health._FUNCTION_NOT_FOUND,
    "NVML_ERROR_GPU_IS_LOST": gpu_health._GPU_IS_LOST,
    "NVML_ERROR_RESET_REQUIRED": gpu_health._RESET_REQUIRED,
    "NVML_ERROR_UNKNOWN": gpu_health._UNKNOWN_ERROR,
    "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION": gpu_health._RECOVERY_FIELD,
    "NVML_FI_DEV_MEMORY_TEMP": gpu_health._MEMORY_TEMPERATURE_FIELD,
    "NVML_MEMORY_ERROR_TYPE_CORRECTED": gpu_health._CORRECTED,
    "NVML_MEMORY_ERROR_TYPE_UNCORRECTED": gpu_health._UNCORRECTED,
    "NVML_VOLATILE_ECC": gpu_health._SINCE_DRIVER_LOAD,
    "NVML_TEMPERATURE_GPU": gpu_health._GPU_SENSOR,
    "NVML_TEMPERATURE_THRESHOLD_SLOWDOWN": gpu_health._SLOWDOWN_THRESHOLD,
    "NVML_TEMPERATURE_THRESHOLD_MEM_MAX": gpu_health._MEMORY_THRESHOLD,
    "NVML_TEMPERATURE_THRESHOLD_GPU_MAX": gpu_health._GPU_THRESHOLD,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_is_nvmls_own(name):
    if not hasattr(pynvml, name):
        pytest.skip("this pynvml is older")
    assert getattr(pynvml, name) == NUMBERS[name]


@pytest.mark.parametrize("call", ["ComputeRunningProcesses_v3", "BAR1MemoryInfo"])
def test_a_call_that_an_old_driver_lacks_costs_one_subject(machine, gpus, monkeypatch, call):  # noqa: F811
    look_up = pynvml._nvmlGetFunctionPointer
    monkeypatch.setattr(
        pynvml, "_nvmlGetFunctionPointer", lambda name: look_up(name.replace(call, "Nothing"))
    )
    gpus("healthy")
    health = gpu_health.gpu_health.read(machine, ProbeRequest())
    assert [len(card["errors"]) for card in health["cards"]] == [1, 1]
    assert health["complaints"] == []
