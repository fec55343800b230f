"""The first code to run on a node. It gets hostprep's program, and has that answer the request.

It is sent as text and run by `exec`, so it imports nothing of hostprep's at first, and it must also parse on
the Pythons that it turns away.
"""

import atexit
import gc
import os
import sys
import time
from typing import Any

NEEDS_PROGRAM = "hostprep-needs-program"
_KEPT_SECONDS = 24 * 3600


def load(header: Any) -> None:
    if sys.version_info < (3, 10) or sys.platform != "linux":
        os.system("grep -s ^PRETTY_NAME= /etc/os-release >&2")
        sys.exit("hostprep-unsupported Python " + ".".join(map(str, sys.version_info[:2])))
    gc.set_threshold(50000)  # most objects come from imports, and last to the end
    atexit.register(gc.freeze)
    logins_mask, program = os.umask(0o022), b""
    # In memory, and in a folder that no other user can write to.
    top = os.path.join("/run/user", str(os.geteuid())) if os.geteuid() else "/run"
    folder = os.path.join(top, "hostprep-programs", header["digest"]) if header.get("digest") else ""
    if not os.path.isdir(folder):
        print("\n" + NEEDS_PROGRAM, flush=True)
        program = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
        if folder:
            _unpack(program, folder)
    if os.path.isdir(folder):
        # Compiling the program takes longer than most requests, so its bytecode is kept.
        sys.dont_write_bytecode = False
        os.utime(folder)
        sys.path.insert(0, folder)
    else:
        descriptor = os.memfd_create("hostprep")
        with open(descriptor, "wb", closefd=False) as archive:
            archive.write(program)
        sys.path.insert(0, os.path.join("/proc/self/fd", str(descriptor)))
    from hostprep.node.serving import serve

    serve(header["request"], program, bool(header.get("follows")), logins_mask)


def _unpack(program: bytes, folder: str) -> None:
    """A node whose /run is full or read-only must still answer."""
    import io
    import shutil
    import zipfile

    programs, draft = os.path.dirname(folder), folder + "." + str(os.getpid())
    try:
        if not os.path.isdir(programs):
            os.mkdir(programs)
        for other in os.scandir(programs):
            if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                aside = other.path + ".old"  # so that no later request finds half of it
                os.rename(other.path, aside)
                shutil.rmtree(aside)
        zipfile.ZipFile(io.BytesIO(program)).extractall(draft)
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
