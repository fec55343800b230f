"""How long a local doctor takes, and how much memory a log of 1 GB. Run it with .venv's Python."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINES = (
    "[ 1234.567890] audit: type=1400 apparmor=STATUS operation=profile_replace name=docker-default\n" * 999
    + "[ 1234.567891] NVRM: Xid (PCI:0000:3b:00): 13, pid=7, Graphics SM Warp Exception\n"
)


def doctor(*arguments):
    """Its seconds, and its peak memory in MB."""
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "hostprep", "doctor", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit("doctor did not run")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


if __name__ == "__main__":
    # As after `pip install`, which compiles the modules.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    doctor()
    print(f"local doctor: {statistics.median(doctor()[0] for _ in range(9)):.2f} s, the median of 9")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        log = Path(folder, "kern.log")
        with log.open("w") as file:
            file.writelines([LINES] * (10**9 // len(LINES)))
        print("a log of 1 GB: {:.0f} s, {:.0f} MB".format(*doctor("--from", log)))
