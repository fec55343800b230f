"""bench's measurements. The job's Python gets this file as its -c argument, so it stands alone.

It prints a line before and after each one, so that a hang shows where it was.
"""

import datetime
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

MARK = "hostprep-bench "
_MIB = 2**20
_LEAST_TIMINGS = 3
_ROWS_CHECKED = 32


class WrongResultError(Exception):
    pass


def tell(**fields: object) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


def label(device: Any) -> str:
    return f"GPU {device.index}" if device.type == "cuda" else "CPU"


def timed(work: Callable[[], object], devices: list[Any], repeats: int = 1) -> float:
    def finish() -> None:
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    finish()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    finish()
    return (time.perf_counter() - began) / repeats


def typical(timings: list[float], device: Any) -> float:
    """A GPU that throttles should show. A CPU is shared with everything else, so it gets its best."""
    return statistics.median(timings) if device.type == "cuda" else min(timings)


def seconds_for(work: Callable[[], object], devices: list[Any], budget: float) -> float:
    timed(work, devices)  # the first call loads kernels and touches pages
    repeats = max(1, min(100, int(0.02 / timed(work, devices)))) if devices[0].type == "cuda" else 1
    timings: list[float] = []
    deadline = time.monotonic() + budget
    while time.monotonic() < deadline or len(timings) < _LEAST_TIMINGS:
        timings.append(timed(work, devices, repeats))
    return typical(timings, devices[0])


def matrix_type(device: Any) -> Any:
    if device.type != "cuda":
        return torch.float32  # most CPUs only emulate 16 bits
    has_bf16 = torch.version.hip or torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bf16 else torch.float16


def matmul(device: Any, budget: float) -> float:
    side = 8192 if device.type == "cuda" else 512
    left, right = (torch.randn(side, side, device=device).to(matrix_type(device)) for _ in range(2))
    first = left @ right
    latest = torch.empty_like(first)
    seconds = seconds_for(lambda: torch.matmul(left, right, out=latest), [device], budget)
    rows = slice(None, None, side // _ROWS_CHECKED)
    wanted = left[rows].cpu().float() @ right.cpu().float()
    # Rounding leaves under 1% of an entry, or of the size that entries usually have.
    if not torch.allclose(latest[rows].cpu().float(), wanted, rtol=0.02, atol=0.02 * side**0.5):
        raise WrongResultError("its product differs from the CPU's")
    if device.type == "cuda" and not torch.equal(first, latest):
        raise WrongResultError("the same product came out differently under load")
    return 2 * side**3 / seconds / 1e12


def copy_speed(source: Any, target: Any, budget: float) -> float:
    devices = sorted((source.device, target.device), key=lambda device: device.type != "cuda")
    target.zero_()
    seconds = seconds_for(lambda: target.copy_(source, non_blocking=True), devices, budget)
    # By way of the host: a broken path between two GPUs may be just as broken on the way back.
    if not torch.equal(source[::61].cpu(), target[::61].cpu()):
        raise WrongResultError("the data did not arrive as it was sent")
    return float(source.nbytes / seconds / 1e9)


def noise(size: int, device: Any) -> Any:
    return torch.randint(1, 2**31 - 1, (size // 4,), dtype=torch.int32, device=device)


def memory(device: Any, budget: float) -> float:
    source = noise((1024 if device.type == "cuda" else 64) * _MIB, device)
    return 2 * copy_speed(source, torch.empty_like(source), budget)  # each byte is read and written


_held: list[Any] = []  # or torch would hand one GPU's pinned buffer, on its NUMA node, to the next


def host_copy(device: Any, budget: float) -> float:
    """The slower direction, from the memory that lies closest."""
    allowed = os.sched_getaffinity(0)
    try:
        with suppress(AssertionError, AttributeError, OSError, ValueError):
            os.sched_setaffinity(0, _closest_cores(device) & allowed)
        here = noise(256 * _MIB, "cpu")
        _held.append(here := here.pin_memory() if device.type == "cuda" else here)
        there = torch.empty_like(here, device=device)
        return min(copy_speed(here, there, budget / 2), copy_speed(there, here, budget / 2))
    finally:
        os.sched_setaffinity(0, allowed)


def _closest_cores(device: Any) -> set[int]:
    card = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    listed = Path(f"/sys/bus/pci/devices/{address}/local_cpulist").read_text()
    spans = [span.split("-") for span in listed.split(",")]
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}


def peer_copy(device: Any, others: list[Any], budget: float) -> float:
    """To the peer that it reaches best, since bridges and switches rightly make some pairs faster."""
    source, speeds = noise(256 * _MIB, device), []
    for other in others:
        tell(doing=f"the copy from {label(device)} to {label(other)}", test="peer_copy")
        try:
            speeds.append(copy_speed(source, torch.empty_like(source, device=other), budget / len(others)))
        except WrongResultError as error:
            raise WrongResultError(f"to {label(other)}, {error}") from None
    return max(speeds)


def all_reduce(device: Any, rendezvous: dict[str, Any], budget: float) -> float:
    """Bus bandwidth, as nccl-tests defines it. The message grows until it is large, or proves slow."""
    from torch import distributed

    def slowest(seconds: float) -> float:
        """Ranks must decide alike."""
        agreed = torch.tensor([seconds], device=device)
        distributed.all_reduce(agreed, distributed.ReduceOp.MAX)
        return float(agreed)

    ranks, is_gpu = rendezvous["world_size"], device.type == "cuda"
    if is_gpu:
        torch.cuda.set_device(device)
    backend, timeout = "nccl" if is_gpu else "gloo", datetime.timedelta(seconds=rendezvous["timeout"])
    distributed.init_process_group(backend, rendezvous["url"], timeout, ranks, rendezvous["rank"])
    most = -slowest(-min(4096, torch.cuda.mem_get_info(device)[1] // _MIB // 4)) if is_gpu else 16
    data = torch.full((_MIB // 4,), rendezvous["rank"] + 1.0, device=device)
    distributed.all_reduce(data)
    if slowest(float((data != ranks * (ranks + 1) / 2).any())):
        raise WrongResultError("the sum came out wrong")

    def once() -> float:
        return slowest(timed(lambda: distributed.all_reduce(data), [device]))

    while (seconds := min(once(), once())) < budget / 8 and 4 * data.nbytes <= most * _MIB:
        data = torch.zeros(4 * data.numel(), device=device)
    timings = [once() for _ in range(max(_LEAST_TIMINGS, min(100, int(budget / seconds))))]
    distributed.destroy_process_group()
    return float(data.nbytes / typical(timings, device) * 2 * (ranks - 1) / ranks / 1e9)


def run_test(test: str, device: Any, measure: Callable[..., float], *arguments: object) -> bool:
    """Whether it could be measured."""
    tell(doing=label(device), test=test)
    try:
        tell(test=test, label=label(device), value=measure(device, *arguments))
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        tell(test=test, label=label(device), error=said, is_wrong=isinstance(error, WrongResultError))
        return False
    return True


def main(request: dict[str, Any]) -> None:
    signal.alarm(request["deadline"] + 5)  # in case whoever started it is gone
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not (request["on_gpus"] and torch.cuda.is_available()):
        devices = [torch.device("cpu")]
        torch.set_num_threads(1)
    first, budget = devices[0], request["seconds"]
    name = torch.cuda.get_device_name(first) if first.type == "cuda" else "CPU"
    kind = str(matrix_type(first)).removeprefix("torch.")
    tell(device=name, count=len(devices), torch=torch.__version__, matrix_type=kind)
    if request["on_gpus"] and first.type != "cuda":
        return
    if rendezvous := request.get("meeting"):
        device = devices[rendezvous["local_rank"] % len(devices)]
        if not run_test(request["tests"][0], device, all_reduce, rendezvous, budget):
            os._exit(1)  # or the other ranks would be left to wait for this one
        return
    for test in request["tests"]:
        for device in devices:
            if test == "peer_copy":
                run_test(test, device, peer_copy, [other for other in devices if other != device], budget / 2)
            else:
                measure = {"matmul": matmul, "memory": memory, "host_copy": host_copy}[test]
                run_test(test, device, measure, budget if test == "matmul" else budget / 4)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)  # the threads of a broken process group can hold up or abort an orderly exit
