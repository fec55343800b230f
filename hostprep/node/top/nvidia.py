"""NVIDIA's GPUs, sampled by a child process that keeps NVML open: starting it is slow, and it may hang."""

import json
import os
import select
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, cast

from hostprep.errors import UnreadableError
from hostprep.node.system.deadline import within
from hostprep.protocol.top import SAMPLER_NAME, GpuSample, GpuUser, unread_gpu

# By their bits in NVML's clocks event reasons. Idleness and clocks that someone has set are no throttling.
_THROTTLING = {0x4: "power cap", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
_HARDWARE_SLOWDOWN, _ITS_KNOWN_CAUSES = 0x8, 0xC0
_GPU_IS_LOST, _RESET_REQUIRED = 15, 16
_GPU_SENSOR, _SLOWDOWN_THRESHOLD = 0, 1
# A failing start of NVML may try to load the driver.
_RETRY_SECONDS = 30
_ONE_READING_SECONDS = 10


class NvmlSampler:
    def __init__(self) -> None:
        self._child: tuple[int, socket.socket] | None = None
        self._asked: float | None = None  # when, if the answer is outstanding

    def sample(self, patience: float) -> list[GpuSample]:
        self._child = self._child or _start()
        pid, channel = self._child
        with suppress(ConnectionError):
            if self._asked is None:
                channel.sendall(b"?")
                self._asked = time.monotonic()
            if not select.select([channel], [], [], patience)[0]:
                raise UnreadableError(f"NVML has not answered for {time.monotonic() - self._asked:.0f} s")
            self._asked = None
            with channel.makefile("rb") as stream:
                line = stream.readline()
            if line.endswith(b"\n"):
                if isinstance(answer := json.loads(line), str):
                    raise UnreadableError(answer)
                return cast("list[GpuSample]", answer)
        channel.close()
        os.waitpid(pid, 0)
        self._child = self._asked = None
        raise UnreadableError("NVML crashed")


def throttling_at(address: str) -> list[str] | None:
    """Of the GPU at that PCI address. None if NVML does not tell."""

    def ask() -> list[str] | None:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        # Drivers before 535 have only the second.
        for call in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
            with suppress(AttributeError, pynvml.NVMLError):
                return _throttling(getattr(pynvml, call)(handle))
        return None

    with suppress(UnreadableError):
        return within(_ONE_READING_SECONDS, "NVML", ask)
    return None


def _throttling(reasons: int) -> list[str]:
    named = [name for bit, name in _THROTTLING.items() if reasons & bit]
    if reasons & _HARDWARE_SLOWDOWN and not reasons & _ITS_KNOWN_CAUSES:
        named.append("hardware")
    return list(dict.fromkeys(named))


def _start() -> tuple[int, socket.socket]:
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        _serve(theirs)
    theirs.close()
    return pid, ours


def _serve(channel: socket.socket) -> NoReturn:
    try:
        # Stuck in the driver with these open, it would keep the SSH command from ending.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        with suppress(OSError):
            Path("/proc/self/comm").write_text(SAMPLER_NAME)
        import pynvml

        answer: object = None
        next_start: float | None = 0
        while channel.recv(1):
            try:
                if next_start is not None and time.monotonic() >= next_start:
                    next_start = time.monotonic() + _RETRY_SECONDS
                    pynvml.nvmlInit()
                    next_start = None
                if next_start is None:
                    answer = [_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
            except pynvml.NVMLError as error:
                answer = f"NVML: {error}"
            channel.sendall(json.dumps(answer).encode() + b"\n")
    finally:
        os._exit(0)


def _gpu(pynvml: Any, index: int) -> GpuSample:
    gpu = unread_gpu(index)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        gpu["error"] = str(error)
        return gpu

    def get(calls: str, *arguments: object) -> Any:
        """From the first of the calls that this card, driver and binding have."""
        for call in calls.split():
            try:
                return getattr(pynvml, f"nvmlDeviceGet{call}")(handle, *arguments)
            except (AttributeError, pynvml.NVMLError) as error:
                if getattr(error, "value", None) in (_GPU_IS_LOST, _RESET_REQUIRED):
                    gpu["error"] = str(error)
        return None

    gpu["name"], gpu["temperature"] = get("Name"), get("TemperatureV Temperature", _GPU_SENSOR)
    gpu["temperature_limit"] = get("TemperatureThreshold", _SLOWDOWN_THRESHOLD)
    if rates := get("UtilizationRates"):
        gpu["load"] = rates.gpu
    # The first version counts what the driver reserves as used.
    if memory := get("MemoryInfo", pynvml.nvmlMemory_v2) or get("MemoryInfo"):
        gpu["memory_used"], gpu["memory_total"] = memory.used, memory.total
    if (milliwatts := get("PowerUsage")) is not None:
        gpu["power"] = milliwatts / 1000
    if (milliwatts := get("EnforcedPowerLimit PowerManagementLimit")) is not None:
        gpu["power_limit"] = milliwatts / 1000
    if (reasons := get("CurrentClocksEventReasons CurrentClocksThrottleReasons")) is not None:
        gpu["throttling"] = _throttling(reasons)
    if (running := get("ComputeRunningProcesses_v3")) is not None:
        gpu["processes"] = [
            GpuUser(pid=each.pid, name=None, user=None, job=None, memory=each.usedGpuMemory)
            for each in running
        ]
    return gpu
