"""A job with an `image`: the same command, in a container that shares all that the supervisor looks at."""

import contextlib
import getpass
import json
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path

from hostprep.node.supervisor import container_nccl, workspace
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.job_spec import JobSpec, is_folder
from hostprep.runtime.checkpoints.copy_place import CopyPlace

_OURS = (
    *("HOSTPREP_", "HF_", "NCCL_", "RCCL_", "GLOO_", "TORCH_", "RCLONE_", "MASTER_"),
    *("PYTHONUNBUFFERED", "OMP_NUM_THREADS"),
)
# These would take the place of the image's own, or steer the docker command.
_NEVER_BY_NAME = ("PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONPATH")
_REMOVAL_SECONDS = 60
_ENTRY = 'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; exec "$@"'
_SHARED = [
    "--network=host",
    "--ipc=host",  # Docker's own /dev/shm has 64 MB
    "--pid=host",  # so that the supervisor can find, signal and kill each rank
    "--cap-add=SYS_NICE",  # Docker's seccomp filter allows a NUMA policy only with it
    "--log-driver=none",  # it would keep the output with its secrets unmasked
]


def command(spec: JobSpec, env: dict[str, str], machine: Machine) -> tuple[list[str], dict[str, str]]:
    """With the docker client's environment. Variables go by name, so that no secret is in an argument."""
    assert spec.image is not None
    home = Path(spec.state_dir, "home")
    home.mkdir(exist_ok=True)
    home.chmod(0o700)  # logins leave their tokens there
    named = {*spec.env, *spec.secrets, *spec.inherited, *(name for name in env if name.startswith(_OURS))}
    values = {"HOME": str(home), "USER": getpass.getuser()} | {
        name: spec.env[name] for name in _NEVER_BY_NAME if name in spec.env
    }
    folders = _folders(spec, env, home)
    argv = [
        *("docker", "run", "--rm", "--init", f"--name={paths.container(spec.state_dir)}", *_SHARED),
        f"--user={os.getuid()}:{os.getgid()}",
        *(f"--group-add={group}" for group in os.getgroups()),
        *_limits(),
        *_devices(spec, machine),
        *(_mount(source, target) for source, target in folders.items()),
        *(
            _mount(path, path, "readonly")
            for path in container_nccl.files_to_mount(spec, env, machine, folders.values())
        ),
        *(f"--env={name}" for name in sorted(named & env.keys() - set(_NEVER_BY_NAME))),
        *(f"--env={name}={value}" for name, value in values.items()),
        *(f"--workdir={spec.workdir}", "--entrypoint=/bin/sh", "--", spec.image),
        *("-c", _ENTRY, workspace.runtime_path(spec) or spec.workdir, *spec.command),
    ]
    return argv, env | {name: os.environ[name] for name in _NEVER_BY_NAME if name in os.environ}


def remove(spec: JobSpec) -> None:
    """It is the daemon's child, so neither a killed client nor a stopped unit ends it."""
    if spec.image is None:
        return
    name, deadline = paths.container(spec.state_dir), time.monotonic() + _REMOVAL_SECONDS
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        _docker("rm", "--force", name)
        # If --rm is already at it, that returns at once, and the name is not free yet.
        while _docker("container", "inspect", name).returncode == 0 and time.monotonic() < deadline:
            time.sleep(0.5)


def _docker(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    argv = ["docker", *arguments]
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_REMOVAL_SECONDS, check=False
    )


def _limits() -> list[str]:
    """The unit's own. A login's limit on locked memory is too low for RDMA, and Docker may exceed it."""
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] if "NOTIFY_SOCKET" in os.environ else -1
    return [f"--ulimit=memlock={locked}", f"--ulimit=nofile={resource.getrlimit(resource.RLIMIT_NOFILE)[1]}"]


def _devices(spec: JobSpec, machine: Machine) -> list[str]:
    options = [f"--device={path}" for path in machine.glob("/dev/infiniband/*") if "by-" not in path]
    if not spec.gpus:
        return options
    if machine.exists("/dev/kfd") and not machine.exists("/dev/nvidiactl"):
        return [*options, "--device=/dev/kfd", "--device=/dev/dri"]
    # A daemon-reload can take away the GPUs that the older hook gives.
    has_cdi = any(machine.glob(f"{folder}/nvidia*") for folder in _cdi_folders())
    return [*options, "--device=nvidia.com/gpu=all" if has_cdi else "--gpus=all"]


def _cdi_folders() -> list[str]:
    """Where the daemon looks for devices. It names none before Docker 25, nor while CDI is switched off."""
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        return list(json.loads(_docker("info", "--format", "{{json .}}").stdout).get("CDISpecDirs") or ())
    return []


def _folders(spec: JobSpec, env: dict[str, str], home: Path) -> dict[str, str]:
    own = [spec.workdir, spec.output_dir, spec.state_dir, *spec.volumes]
    optional = [env.get("HF_HOME", ""), "/etc/nccl.conf", spec.datasets or ""]
    folders = {path: path for path in (*own, *filter(os.path.exists, optional))}
    # Inside, nothing would tell that its volume is not mounted.
    if spec.copy_to and (place := CopyPlace(spec, env)).folder and not place.absence():
        if not is_folder(spec.copy_to):
            place.folder.mkdir(parents=True, exist_ok=True)  # as rclone would
        folders[str(place.folder.parent)] = str(place.folder.parent)
    if spec.copy_to and not is_folder(spec.copy_to) and (rclone := shutil.which("rclone")):
        folders[rclone] = "/usr/local/bin/rclone"
        if (settings := Path.home() / ".config/rclone").is_dir():
            folders[str(settings)] = str(home / ".config/rclone")
    return folders


def _mount(source: str, target: str, *options: str) -> str:
    fields = ("type=bind", f"source={source}", f"target={target}", *options)
    return "--mount=" + ",".join('"' + field.replace('"', '""') + '"' for field in fields)  # it is CSV
