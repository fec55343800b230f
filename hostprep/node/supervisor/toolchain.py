"""Which of the node's CUDA toolkits a job compiles with."""

import glob
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from hostprep.node.system.dpkg import numbers
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import JobSpec

_SYSTEMS_OWN = ("/usr/bin/nvcc", "/bin/nvcc", "/usr/local/cuda/bin/nvcc")


def cuda_home(machine: Machine, spec: JobSpec, env: Mapping[str, str]) -> str | None:
    """The one for the job's torch, unless the user has chosen. By itself, torch would take the newest."""
    nvcc = shutil.which("nvcc", path=env.get("PATH"))
    if spec.image or {"CUDA_HOME", "CUDA_PATH"} & env.keys() or nvcc not in (None, *_SYSTEMS_OWN):
        return None
    if not (wanted := _torchs_cuda(spec)):
        return None
    homes = [
        path.removesuffix("/bin/nvcc") for path in machine.glob(f"/usr/local/cuda-{wanted[0]}.*/bin/nvcc")
    ]
    return min(homes, key=lambda home: abs(numbers(home)[1] - wanted[1]), default=None)


def _torchs_cuda(spec: JobSpec) -> list[int]:
    # What `setup` has installed lies over the job's environment.
    for prefix in (os.path.join(spec.state_dir, "setup-env"), str(Path(spec.python).parent.parent)):
        for path in glob.glob(f"{glob.escape(prefix)}/lib/python3*/*-packages/torch/version.py"):
            told = re.search(r"(?m)^cuda\b.*= *['\"](\d+\.\d+)", Path(path).read_text(errors="replace"))
            return numbers(told[1]) if told else []
    return []
