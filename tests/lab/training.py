"""Builds the wheelhouse and the ready environment that let nodes train offline."""

import platform
import re
import sys
from pathlib import Path

from . import images
from .cache import cached
from .chroot import BUILD_TIMEOUT, MORTAL, run_in
from .processes import CommandFailed, run

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints.txt"
PACKAGES = ["torch", "transformers", "accelerate", "deepspeed", "ninja"]
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"

WHEELHOUSE = "/opt/wheelhouse"
VENV = "/opt/venv"
DRIVE_LABEL = "lab-venv"
DRIVE_SIZE = "2G"
PIP_CONF = f"[global]\nno-index = true\nfind-links = {WHEELHOUSE}\ndisable-pip-version-check = true\n"


def binds(release):
    """The folders to bind into a training node, and where."""
    return {wheelhouse(release): WHEELHOUSE, environment(release): VENV}


def wheelhouse(release):
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE))
    target = _target_options(images.base(release))

    def build(folder):
        # DeepSpeed is published as source only; with no operator compiled, its wheel suits any Python.
        _pip("wheel", "--no-deps", f"--wheel-dir={folder}", "deepspeed")
        download = ["download", *target, f"--dest={folder}", f"--find-links={folder}"]
        # Asking for "+cpu" by name fails at once where pip would otherwise fetch gigabytes of CUDA.
        torch = f"torch=={pins['torch']}+cpu"
        try:
            _pip(*download, "--no-deps", torch)
        except CommandFailed as error:
            if not re.search("No matching distribution|ResolutionImpossible", error.stderr):
                raise
            _pip(*download, "--no-deps", f"--index-url={TORCH_CPU_INDEX}", torch)
        _pip(*download, torch, *PACKAGES, "setuptools", "wheel")

    return cached(f"{release}-wheelhouse", (pins, PACKAGES, target), build)


def tensorboard(release):
    """A folder of packages for the node's Python."""
    options = [*_target_options(images.base(release)), "tensorboard", "setuptools"]
    return cached(f"{release}-tensorboard", options, lambda to: _pip("install", f"--target={to}", *options))


def environment(release):
    """A virtual environment made by the node's own Python, at the path where nodes see it."""
    layers, wheels = images.layers(release, preinstalled=True), wheelhouse(release)
    script = f"""
python3 -m venv {VENV}
{VENV}/bin/pip install --no-index --no-compile --find-links={WHEELHOUSE} {" ".join(PACKAGES)}
# On every core, which pip does not do. Some packages ship templates that are not valid Python.
python3 -m compileall -qq -j0 {VENV}/lib || true
"""

    def build(folder):
        run_in(layers, script, binds={wheels: WHEELHOUSE, folder: VENV})

    return cached(f"{release}-venv", (wheels.name, script), build)


def drive(release):
    """The same environment as a disk image, for a virtual machine's `drives`."""
    source = environment(release)

    def build(folder):
        options = ["-q", "-t", "ext4", "-O", "^has_journal", "-L", DRIVE_LABEL]
        run([*MORTAL, "mke2fs", *options, "-d", source, folder / "disk", DRIVE_SIZE], timeout=BUILD_TIMEOUT)

    return cached(f"{release}-venv-drive", (source.name, DRIVE_LABEL, DRIVE_SIZE), build) / "disk"


def mount_drive(vm):
    """Now and at every boot."""
    vm.run(f"echo 'LABEL={DRIVE_LABEL} {VENV} ext4 ro 0 0' >> /etc/fstab && mkdir {VENV} && mount {VENV}")


def _target_options(image):
    """Make pip choose wheels for the image's Python and C library instead of ours."""
    probe = "import os, sys; print(sys.version_info.minor, os.confstr('CS_GNU_LIBC_VERSION').split('.')[1])"
    python, glibc = run(["chroot", image, "/usr/bin/python3", "-BIc", probe]).stdout.split()
    platforms = ["linux", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, int(glibc) + 1))]
    return [
        "--only-binary=:all:",
        f"--python-version=3.{python}",
        *(f"--platform={name}_{platform.machine()}" for name in reversed(platforms)),
    ]


def _pip(*arguments):
    pip = [*MORTAL, sys.executable, "-m", "pip"]
    run([*pip, *arguments, f"--constraint={CONSTRAINTS}"], timeout=BUILD_TIMEOUT)
