"""Keeps what is slow to build, under the hash of its recipe."""

import fcntl
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path


def cached(name, recipe, build):
    """Return the folder that `build(folder)` fills, building it only if this recipe is new."""
    cache = Path(os.environ.get("HOSTPREP_LAB_CACHE", "/var/cache/hostprep-lab")).resolve()
    finished = cache / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if finished.exists():
        return finished
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            _build_in_place_of(finished, cache / f".{name}.partial", build)
    return finished


def _build_in_place_of(finished, partial, build):
    print(f"lab: building {finished.name}", file=sys.stderr, flush=True)
    started = time.monotonic()
    shutil.rmtree(partial, ignore_errors=True)
    # Unprivileged users on the nodes read these files.
    umask = os.umask(0o022)
    try:
        partial.mkdir()
        build(partial)
        partial.rename(finished)
    finally:
        os.umask(umask)
        shutil.rmtree(partial, ignore_errors=True)
    print(f"lab: built {finished.name} in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
