"""Sequential writes and reads with fio, on a file that has no name and so is never left behind."""

import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from hostprep.atomic import free_bytes
from hostprep.errors import HostprepError
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine, describe
from hostprep.protocol.bench import DISK_TESTS, BenchError, BenchRequest, BenchResults
from hostprep.wording import size_text

_BLOCK = 2**20
_MOST_WRITTEN, _LEAST_WRITTEN = 8 * 2**30, 64 * 2**20
_SHARE_OF_FREE = 10
_GRACE_SECONDS = 60


def measure_disks(machine: Machine, request: BenchRequest, results: BenchResults) -> None:
    tests = [test for test in DISK_TESTS if test in request.tests]
    if tests and not machine.has("fio"):
        remedy = "Install it, or have `hostprep bench --install` do so."
        results["troubles"] |= dict.fromkeys(tests, unknown("fio is not installed", [], remedy))
        return
    seen: list[int] = []
    deadline = 2 * request.seconds + _GRACE_SECONDS
    for folder in request.folders if tests else ():
        try:
            # In a child: the volume may hang, and it takes on the identity of the folder's owner.
            found = within(deadline, folder, partial(_measure, folder, request.seconds, seen))
        except HostprepError as error:
            problem = unknown("a volume could not be measured", [f"{folder}: {describe(error)}"], "")
            results["troubles"] |= dict.fromkeys(tests, problem)
            continue
        if found:
            volume, label, speeds = found
            seen.append(volume)
            for test in tests:
                results["values"].setdefault(test, {})[label] = speeds[test]


def unknown(summary: str, evidence: list[str], remedy: str) -> BenchError:
    return BenchError(status="unknown", summary=summary, evidence=evidence, remedy=remedy)


def _measure(wanted: str, seconds: float, seen: list[int]) -> tuple[int, str, dict[str, float]] | None:
    folder = next(path for path in (Path(wanted), *Path(wanted).parents) if path.is_dir())
    if os.geteuid() and not os.access(folder, os.W_OK):
        folder = Path.cwd()  # where `job run` would write
    status = folder.stat()
    if status.st_dev in seen:
        return None
    free = _MOST_WRITTEN if (told := free_bytes(folder)) is None else told
    size = min(_MOST_WRITTEN, free // _SHARE_OF_FREE) // _BLOCK * _BLOCK
    if size < _LEAST_WRITTEN:
        raise HostprepError(f"it has less than {size_text(_LEAST_WRITTEN * _SHARE_OF_FREE)} free")
    if os.geteuid() == 0 and status.st_uid:  # an NFS server may take root for nobody
        os.setgroups([])
        os.setgid(status.st_gid)
        os.setuid(status.st_uid)
    with tempfile.TemporaryFile(dir=folder) as scratch:
        scratch.truncate(size)
        written, write_speed = _fio(scratch.fileno(), "write", size, seconds)
        _, read_speed = _fio(scratch.fileno(), "read", written, seconds)
    return status.st_dev, str(folder), dict(zip(DISK_TESTS, (write_speed, read_speed), strict=True))


def _fio(descriptor: int, direction: str, size: int, seconds: float) -> tuple[int, float]:
    """Bytes, and GB/s. It gets past the page cache, whose speed is the memory's."""
    command = [
        *("fio", "--name=hostprep", f"--filename=/dev/fd/{descriptor}", "--output-format=json", "--thread"),
        *(f"--rw={direction}", f"--bs={_BLOCK}", f"--size={size}", f"--runtime={round(seconds * 1000)}ms"),
        *("--direct=1", "--ioengine=libaio", "--iodepth=16", "--end_fsync=1", "--overwrite=1"),
        "--buffer_compress_percentage=0",
    ]
    done = subprocess.run(command, pass_fds=[descriptor], capture_output=True, errors="replace", cwd="/")
    if done.returncode:
        said = done.stderr.strip() or f"fio ended with status {done.returncode}"
        raise HostprepError(said.splitlines()[0])
    told = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][direction]
    return told["io_bytes"], told["bw_bytes"] / 1e9
