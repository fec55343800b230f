"""What `conda activate` would do, for a prefix of conda's, mamba's or micromamba's, without any of them."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from hostprep.errors import HostprepError

# Packages such as the CUDA toolkit and the compilers set their variables in these scripts.
_SCRIPT = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script" >&2; done; exec env -0'


def activated(env: dict[str, str], prefix: Path) -> dict[str, str]:
    if not (prefix / "conda-meta").is_dir():
        return env
    env = env | {"CONDA_PREFIX": str(prefix), "PATH": f"{prefix / 'bin'}:{env.get('PATH', os.defpath)}"}
    with contextlib.suppress(FileNotFoundError, ValueError):  # from `conda env config vars set`
        env |= json.loads((prefix / "conda-meta/state").read_bytes()).get("env_vars", {})
    if not any(prefix.glob("etc/conda/activate.d/*.sh")):
        return env
    try:
        said = subprocess.check_output(
            ["bash", "-c", _SCRIPT], env=env, stdin=subprocess.DEVNULL, timeout=120
        )
    except subprocess.SubprocessError as error:
        raise HostprepError(
            f"the scripts in {prefix}/etc/conda/activate.d failed or hung", "Try `conda activate` there."
        ) from error
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in said.split(b"\0") if entry)
