"""Real releases of rclone besides the machine's own, fetched once into the lab's cache."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.lab.cache import cached

# Ubuntu 22.04 has 1.53.3, as Debian 11 does. `serve s3` came in 1.65.
_OLDEST = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} bullseye main"
_NEWEST = "rclone=1.73.3"
_MIRRORS = ("http://deb.debian.org/debian", "http://archive.debian.org/debian")


def rclone(release):
    """The program, alone in its folder. `release` is oldest, installed or newest."""
    if release == "installed":
        return Path(shutil.which("rclone"))
    client, fetch = {"oldest": ("apt-get", _from_debian), "newest": ("micromamba", _from_conda_forge)}[
        release
    ]
    if shutil.which(client) is None:
        pytest.skip(f"{client} is not installed")
    return cached(f"rclone-{release}", (_OLDEST, _NEWEST), fetch) / "rclone"


def _from_conda_forge(folder):
    prefix = folder / "environment"
    command = [
        "micromamba",
        "create",
        "-qy",
        "-p",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
        _NEWEST,
    ]
    subprocess.run(command, check=True)
    shutil.copy(prefix / "bin/rclone", folder)
    shutil.rmtree(prefix)


def _from_debian(folder):
    work = folder / "apt"
    (work / "lists/partial").mkdir(parents=True)
    options = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": work / "lists",
        "Dir::State::status": "/dev/null",
        "Dir::Cache": work,
        "Acquire::Check-Valid-Until": "false",
        "Acquire::Languages": "none",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    for mirror in _MIRRORS:
        (work / "sources.list").write_text(_OLDEST.format(mirror=mirror) + "\n")
        if subprocess.run([*apt, "update", "--error-on=any"]).returncode == 0:
            break
    subprocess.run([*apt, "download", "rclone"], cwd=work, check=True)
    subprocess.run(["dpkg-deb", "-x", *work.glob("*.deb"), work / "files"], check=True)
    shutil.copy(work / "files/usr/bin/rclone", folder)
    shutil.rmtree(work)
