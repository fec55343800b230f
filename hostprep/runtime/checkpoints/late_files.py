"""A shared folder that shows one node's new files to another only later, as a bucket's mount does."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from hostprep.errors import RefusalError

_MAY_BE_SHARED = re.compile(r"fuse(\..*)?|nfs\d?|cifs|smb\d?|9p|virtiofs")
# Their caches of a folder's names last up to a minute by default.
_PATIENCE_SECONDS = 75


def wait_for_any(probes: list[Path], folder: Path) -> bool:
    """Whether another node's probe shows up after all. On a local disk it never will."""
    deadline = time.monotonic() + (_PATIENCE_SECONDS if _may_be_shared(folder) else 0)
    while not any(map(os.path.exists, probes)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(1)
    return True


def refusal(folder: Path) -> RefusalError:
    return RefusalError(
        f"some nodes see each other's new files in {folder} only later, as on a mounted bucket. Save to a "
        "local folder and name that place in checkpoints.copy_to, or use a shared file system that shows a "
        "file once it is closed."
    )


def _may_be_shared(folder: Path) -> bool:
    number = folder.stat().st_dev
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        if line.split(" ")[2] == f"{os.major(number)}:{os.minor(number)}":
            return bool(_MAY_BE_SHARED.fullmatch(line.partition(" - ")[2].split(" ")[0]))
    return False
