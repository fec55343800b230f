"""Whose torch bench uses, and as whom it runs."""

import glob
import importlib.util
import os
import pwd
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.jobs import status
from hostprep.node.system.conda import activated
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.bench import BenchRequest
from hostprep.protocol.paths import JobPaths

# Of a job's variables, those that decide how its ranks talk. The rest describe one launch.
_TRANSPORT = ("NCCL_", "RCCL_", "FI_", "UCX_", "HSA_", "LD_LIBRARY_PATH")
_REMEDY = "Name an environment with --python, or have one built with --install."


@dataclass(frozen=True)
class Environment:
    python: str
    variables: dict[str, str]
    user: pwd.struct_passwd | None  # None: whoever runs bench

    @classmethod
    def find(cls, machine: Machine, request: BenchRequest) -> "Environment":
        python, of_job = (_named(request.python), {}) if request.python else _latest(machine)
        prefix = Path(python).parent.parent
        user = _user(prefix, request.user) if os.geteuid() == 0 else None
        variables = dict(os.environ) | request.env | of_job
        if user:
            variables |= {"HOME": user.pw_dir, "USER": user.pw_name}
        # A conda prefix's scripts are its owner's, which root must not run.
        return cls(python, variables if user and prefix.stat().st_uid else activated(variables, prefix), user)


def _named(python: str) -> str:
    for path in (python, os.path.join(python, "bin/python")):
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise HostprepError(f"there is no {python} on this host", _REMEDY)


def _latest(machine: Machine) -> tuple[str, dict[str, str]]:
    """That of the job which was deployed last, else the one that was built last, else this one."""
    specs = [spec for spec in status.specs(machine).values() if not spec.image and _has_torch(spec.python)]
    if specs:
        spec = max(specs, key=lambda spec: machine.path(JobPaths(spec.name).spec).stat().st_mtime)
        return spec.python, {name: value for name, value in spec.env.items() if name.startswith(_TRANSPORT)}
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = (machine.path(paths.ENVIRONMENTS), Path(cache, "hostprep/envs"))
    marks = [mark for folder in folders for mark in folder.glob(f"*/{paths.ENVIRONMENT_MARKER}")]
    marks.sort(key=lambda mark: -mark.stat().st_mtime)
    built = [str(mark.parent / "bin/python") for mark in marks]
    own = [sys.executable] if importlib.util.find_spec("torch") else []
    for python in (*filter(_has_torch, built), *own):
        return python, {}
    raise HostprepError("no job's environment with torch is on this host", _REMEDY)


def _has_torch(python: str) -> bool:
    prefix = glob.escape(os.path.dirname(os.path.dirname(python)))
    return any(glob.glob(f"{prefix}{local}/lib/python3*/*-packages/torch") for local in ("", "/local"))


def _user(prefix: Path, usual: str | None) -> pwd.struct_passwd | None:
    """Never root in an environment that somebody else can change."""
    if owner := prefix.stat().st_uid:
        with suppress(KeyError):
            return pwd.getpwuid(owner)
        return pwd.struct_passwd((str(owner), "", owner, prefix.stat().st_gid, "", "/", ""))
    is_open = all(folder.stat().st_mode & 1 for folder in (prefix, *prefix.parents))
    with suppress(KeyError):
        return pwd.getpwnam(usual) if usual and is_open else None
    return None
