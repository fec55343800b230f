"""Gets a job's folders, files and environment ready."""

import json
import os
import re
import shutil
import socket
import tempfile
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from hostprep.atomic import replace_file
from hostprep.errors import HostprepError
from hostprep.node.supervisor.code import unpack
from hostprep.node.system.conda import activated
from hostprep.protocol.job_spec import JobSpec, is_folder
from hostprep.protocol.variables import STATE_DIR_VARIABLE
from hostprep.runtime import startup

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_OWN_IMPORT = re.compile(rb"from hostprep(\.runtime)?\b")
_RUNTIME = "runtime"
_EXTENSIONS = "torch-extensions"
_LISTING, _SETUP_DONE = "code.json", "setup-done.json"
_SUPERVISOR_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")


def is_emptied(spec: JobSpec) -> bool:
    """Whether the working folder has lost all that was unpacked into it."""
    workdir = Path(spec.workdir)
    if spec.code_archive is None or not Path(spec.state_dir, _LISTING).exists():
        return False
    return not (os.path.isdir(workdir) and any(workdir.iterdir()))


def prepare(spec: JobSpec) -> None:
    state_dir = Path(spec.state_dir)
    if is_emptied(spec):  # and so has lost what the set-up made there
        (state_dir / _SETUP_DONE).unlink(missing_ok=True)
    if spec.code_archive is not None:
        unpack(Path(spec.code_archive), Path(spec.workdir), state_dir / _LISTING)
    if spec.image is None and shutil.which(spec.python) is None:
        raise HostprepError(
            f"the interpreter {spec.python} is missing or cannot be run by this user",
            "Correct the job's `python`, or deploy it again to build its environment.",
        )
    try:
        Path(spec.output_dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=spec.output_dir).close()
    except OSError as error:
        raise HostprepError(
            f"cannot write to the output folder {spec.output_dir}: {error.strerror}",
            "Give it to the job's user, or choose another `output_dir`.",
        ) from error
    if spec.copy_to and not is_folder(spec.copy_to) and shutil.which("rclone") is None:
        raise HostprepError("checkpoints.copy_to needs rclone, which is not installed", "Install it.")
    for name, text in spec.files.items():
        replace_file(state_dir / name, text.encode(), mode=0o600)
    install_runtime(spec)


def read_secrets(spec: JobSpec) -> dict[str, str]:
    if spec.secrets_file is None:
        return {name: os.environ[name] for name in (*spec.secrets, spec.webhook or "") if name in os.environ}
    try:
        secrets = json.loads(Path(spec.secrets_file).read_bytes())
    except ValueError:
        secrets = None
    if not isinstance(secrets, dict) or not all(isinstance(value, str) for value in secrets.values()):
        raise HostprepError(f"{spec.secrets_file} is not a JSON object of strings", "Deploy the job again.")
    return secrets


def environment(spec: JobSpec, secrets: dict[str, str]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _SUPERVISOR_ONLY}
    if spec.image is None:
        env = activated(env, Path(spec.python).parent.parent)
    env["PYTHONUNBUFFERED"] = "1"
    env["TORCH_EXTENSIONS_DIR"] = build_folder(spec)
    if "MASTER_PORT" not in spec.env:
        env["MASTER_PORT"] = str(free_port())
    env |= spec.env | secrets
    if spec.webhook not in (None, *spec.secrets):
        env.pop(spec.webhook or "", None)
    env[STATE_DIR_VARIABLE] = spec.state_dir
    if spec.image is None:
        env["PATH"] = _search_path(os.path.dirname(spec.python), env.get("PATH", os.defpath))
        env["PYTHONPATH"] = _search_path(runtime_path(spec), env.get("PYTHONPATH", ""))
    return {name: value for name, value in env.items() if value or name != "PYTHONPATH"}


def runtime_path(spec: JobSpec) -> str:
    return os.path.join(spec.state_dir, _RUNTIME) if spec.runtime else ""


def build_folder(spec: JobSpec) -> str:
    return os.path.join(spec.state_dir, _EXTENSIONS)


def clear_build_locks(spec: JobSpec) -> None:
    """torch waits for ever, silently, on the lock of a killed build. No other job builds in this folder."""
    for lock in Path(build_folder(spec)).rglob("lock"):
        lock.unlink()


def install_runtime(spec: JobSpec) -> None:
    if not spec.runtime:
        return
    folder = Path(runtime_path(spec))
    shutil.rmtree(folder, ignore_errors=True)
    package, target = resources.files("hostprep"), folder / startup.PACKAGE
    for name in ("runtime", "protocol", "atomic.py", "errors.py"):
        _copy_renamed(package / name, target if name == "runtime" else target / name)
    (target / "startup.py").rename(folder / "sitecustomize.py")
    (folder / "hostprep_loop.py").write_text(f"from {startup.PACKAGE}.adapters.accelerate.loop import Loop\n")


def _copy_renamed(source: "Traversable", target: Path) -> None:
    """Under a name of its own, since the job's environment may hold another release of hostprep."""
    if source.name.endswith(".py"):
        target.write_bytes(_OWN_IMPORT.sub(f"from {startup.PACKAGE}".encode(), source.read_bytes()))
    elif source.is_dir() and source.name != "__pycache__":
        target.mkdir(parents=True)
        for inner in source.iterdir():
            _copy_renamed(inner, target / inner.name)


def _search_path(*entries: str) -> str:
    return os.pathsep.join(filter(None, entries))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
