"""Gets a job's folders, files and environment ready."""

import json
import os
import shutil
import socket
import tempfile
from importlib import resources
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.jobspec import JobSpec
from hostprep.node.supervisor.code import unpack
from hostprep.training import startup
from hostprep.training.channel import STATE_DIR_VARIABLE
from hostprep.training.files import replace_file

_RUNTIME = "runtime"
_EXTENSIONS = "torch-extensions"
_SUPERVISOR_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")


def prepare(spec: JobSpec) -> None:
    state_dir = Path(spec.state_dir)
    if spec.code_archive is not None:
        unpack(Path(spec.code_archive), Path(spec.workdir), state_dir / "code.json")
    if shutil.which(spec.python) is None:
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
    for name, text in spec.files.items():
        replace_file(state_dir / name, text.encode())
    if spec.runtime:
        _install_runtime(state_dir / _RUNTIME)


def read_secrets(spec: JobSpec) -> dict[str, str]:
    if spec.secrets_file is None:
        return {}
    try:
        secrets = json.loads(Path(spec.secrets_file).read_bytes())
    except ValueError:
        secrets = None
    if not isinstance(secrets, dict) or not all(isinstance(value, str) for value in secrets.values()):
        raise HostprepError(f"{spec.secrets_file} is not a JSON object of strings", "Deploy the job again.")
    return secrets


def environment(spec: JobSpec, secrets: dict[str, str]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _SUPERVISOR_ONLY}
    env["PYTHONUNBUFFERED"] = "1"
    env["TORCH_EXTENSIONS_DIR"] = os.path.join(spec.state_dir, _EXTENSIONS)
    if "MASTER_PORT" not in spec.env:
        env["MASTER_PORT"] = str(free_port())
    env |= spec.env | secrets
    env[STATE_DIR_VARIABLE] = spec.state_dir
    env["PATH"] = _search_path(os.path.dirname(spec.python), env.get("PATH", os.defpath))
    if spec.runtime:
        env["PYTHONPATH"] = _search_path(os.path.join(spec.state_dir, _RUNTIME), env.get("PYTHONPATH", ""))
    return env


def clear_build_locks(spec: JobSpec) -> None:
    """torch waits for ever, silently, on the lock of a killed build. No other job builds in this folder."""
    for lock in Path(spec.state_dir, _EXTENSIONS).rglob("lock"):
        lock.unlink()


def _install_runtime(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    package = folder / startup.PACKAGE
    package.mkdir(parents=True, exist_ok=True)
    for source in resources.files("hostprep.training").iterdir():
        if source.name.endswith(".py"):
            target = folder / "sitecustomize.py" if source.name == "startup.py" else package / source.name
            target.write_bytes(source.read_bytes())


def _search_path(*entries: str) -> str:
    return os.pathsep.join(filter(None, entries))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
