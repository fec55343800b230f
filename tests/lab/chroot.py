"""Runs build steps on a stack of image layers."""

import contextlib
import os
import shlex
import tempfile
from pathlib import Path

from .processes import run

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BUILD_TIMEOUT = 1800
# A build that outlived a killed test run would write into the next run's attempt.
MORTAL = ["setpriv", "--pdeathsig=KILL"]
# Mounts and processes end with these namespaces, however the build ends.
ISOLATED = [*MORTAL, "unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]


def overlay_command(layers, upper, work, root):
    """The command that mounts `layers`, lowest first, at `root`, with changes going to `upper`."""
    for folder in (upper, work, root):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    lower = ":".join(str(layer) for layer in reversed(layers))
    # "volatile" makes fsync free, which is most of what dpkg waits for.
    options = f"lowerdir={lower},upperdir={upper},workdir={work},volatile"
    return ["mount", "-t", "overlay", "-o", options, "overlay", str(root)]


@contextlib.contextmanager
def scratch_beside(folder):
    """A temporary folder on the same file system, as an overlay's work folder has to be."""
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder.parent) as scratch:
        yield Path(scratch)


def run_in(layers, script, *, changes=None, binds=None, online=False):
    """Run a shell script inside the image. What it changes is kept only if `changes` names a folder."""
    with scratch_beside(layers[0]) as scratch:
        root = scratch / "root"
        steps = [
            overlay_command(layers, changes or scratch / "upper", scratch / "work", root),
            # Read-only, so that no maintainer script can reach this machine's kernel settings.
            ["mount", "-t", "proc", "-o", "ro", "proc", f"{root}/proc"],
        ]
        for source, target in (binds or {}).items():
            steps.append(["mount", "--bind", "-o", "X-mount.mkdir", str(source), f"{root}{target}"])
        if online:
            steps.append(["cp", "--remove-destination", "/etc/resolv.conf", "/etc/hosts", f"{root}/etc"])
        steps.append(["chroot", str(root), "sh", "-ec", script])
        env = {name: value for name, value in os.environ.items() if online and name.endswith("_proxy")}
        env |= {"PATH": PATH, "LC_ALL": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive"}
        network = [] if online else ["--net"]
        commands = "\n".join(shlex.join(step) for step in steps)
        run([*ISOLATED, *network, "sh", "-ec", commands], env=env, timeout=BUILD_TIMEOUT)
