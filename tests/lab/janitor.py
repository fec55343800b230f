"""Tears a lab down from a process of its own, so that even a killed test run leaves nothing behind."""

import shutil
import subprocess
import sys
from pathlib import Path

from . import cgroups, network
from .processes import run, start


def start_for(folder):
    """Start a process that sweeps once it reads a line, or once this process is gone."""
    project = Path(__file__).resolve().parents[2]
    program = f"import sys; from {__name__} import main; main(sys.argv[1])"
    argv = [sys.executable, "-c", program, folder]
    return start(argv, cwd=project, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def main(folder):
    sys.stdin.readline()
    sweep(Path(folder))


def sweep(folder):
    """Remove the lab whose work folder this is. Its cgroup and its namespaces carry the folder's name."""
    network.destroy(folder.name)
    cgroups.destroy(folder.name)
    for namespace in network.NAMESPACES.glob(f"{folder.name}-*"):
        network.destroy(namespace.name)
    # A systemd-nspawn that was killed leaves these, under its machine's name.
    for leftover in Path("/run/systemd/nspawn").glob(f"*/{folder.name.replace('_', '-')}-*"):
        remove_folder(leftover)
    remove_folder(folder)


def remove_folder(folder):
    mount_points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    for mount_point in reversed(mount_points):
        if Path(mount_point).is_relative_to(folder):
            run(["umount", "--lazy", mount_point])
    shutil.rmtree(folder)
