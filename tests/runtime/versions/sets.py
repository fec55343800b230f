"""The sets of versions that the runtime is tested on, and their environments in a cache folder."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

_CONSTRAINTS = (Path(__file__).parents[2] / "constraints.txt").read_text().splitlines()
_NEWEST = dict(line.split("==") for line in _CONSTRAINTS if "==" in line)


@dataclass(frozen=True)
class VersionSet:
    python: str
    torch: str
    transformers: str
    accelerate: str
    deepspeed: str
    lightning: str
    numpy: str = "2"

    def requirements(self):
        names = ("transformers", "accelerate", "deepspeed", "lightning")
        pinned = [f"{name}=={getattr(self, name)}" for name in names]
        return [*pinned, f"numpy=={self.numpy}.*", "datasets", "ninja"]


SETS = {
    "oldest": VersionSet("3.9", "2.3.1", "4.40.2", "0.30.1", "0.16.0", "2.2.0", numpy="1"),
    "middle": VersionSet("3.12", "2.6.0", "4.51.3", "1.6.0", "0.17.6", "2.5.1"),
    "newest": VersionSet(
        "3.13",
        "2.14.1",
        *(_NEWEST[name] for name in ("transformers", "accelerate", "deepspeed", "lightning")),
    ),
}


def interpreter_of(name):
    """Builds the environment unless the cache has it. conda-forge has torch without CUDA's gigabytes."""
    versions = SETS[name]
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hostprep-versions")
    cache = Path(os.environ.get("HOSTPREP_VERSIONS_CACHE") or default).absolute()
    digest = hashlib.sha256(repr([versions, versions.requirements()]).encode()).hexdigest()[:10]
    prefix = cache / f"{name}-{digest}"
    python, built = str(prefix / "bin/python"), prefix / ".built"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            if shutil.which("micromamba") is None:
                raise FileNotFoundError(f"micromamba is not installed, and {cache} has no {name} set")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
            create += ["--override-channels", "--channel", "conda-forge", "pip"]
            create += [f"python={versions.python}", f"numpy={versions.numpy}"]
            subprocess.run([*create, f"pytorch={versions.torch}=cpu_*"], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *versions.requirements()], check=True)
            built.touch()
    return python
