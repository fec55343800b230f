"""The machine that the probe reads and the writer changes, under a root that tests can move."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from hostprep.errors import HostprepError, NeedsRootError, UnsupportedError

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ENVIRONMENT = {"PATH": _PATH, "LC_ALL": "C.UTF-8"}


def _explained(error: Exception) -> HostprepError:
    if isinstance(error, PermissionError) and os.geteuid() != 0:
        return NeedsRootError(f"only root can read {error.filename or 'it'}")
    if isinstance(error, OSError) and error.strerror:
        return HostprepError(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    return error if isinstance(error, HostprepError) else HostprepError(f"{type(error).__name__}: {error}")


def describe(error: Exception) -> str:
    return _explained(error).message


def error_record(error: Exception) -> dict[str, str]:
    return {"error": describe(error), "remedy": _explained(error).remedy}


class Machine:
    def __init__(self, root: str | Path = "/") -> None:
        self.root = Path(root)

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def exists(self, path: str) -> bool:
        return os.path.exists(self.path(path))

    def text(self, path: str) -> str | None:
        """A file that only root or the kernel writes. Anything else goes through system.files."""
        try:
            return self.path(path).read_text(encoding="utf-8", errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def lines(self, path: str) -> list[str]:
        return (self.text(path) or "").splitlines()

    def glob(self, pattern: str) -> list[str]:
        return sorted(f"/{path.relative_to(self.root)}" for path in self.root.glob(pattern.lstrip("/")))

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @property
    def boot_id(self) -> str:
        return self.text("/proc/sys/kernel/random/boot_id") or ""

    @property
    def has_systemd(self) -> bool:
        return self.exists("/run/systemd/system")

    def require_systemd(self) -> None:
        if not self.has_systemd:
            raise UnsupportedError("systemd is not running here")

    def has(self, program: str) -> bool:
        return shutil.which(program, path=_PATH) is not None

    def run(self, *argv: str, timeout: float = 30) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                env=ENVIRONMENT,
            )
        except subprocess.TimeoutExpired:
            raise HostprepError(f"`{shlex.join(argv)}` did not end within {timeout:g} s") from None

    def output(self, *argv: str, timeout: float = 30) -> str:
        done = self.run(*argv, timeout=timeout)
        if done.returncode != 0:
            said = (done.stderr + done.stdout).strip()[-1000:] or f"exit status {done.returncode}"
            raise HostprepError(f"`{shlex.join(argv)}` failed: {said}")
        return done.stdout

    def unit_properties(self, unit: str, *names: str) -> dict[str, str]:
        self.require_systemd()
        shown = self.output("systemctl", "show", f"--property={','.join(names)}", "--", unit)
        return dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)

    def unit_states(self, *patterns: str) -> dict[str, dict[str, str]]:
        """Of those that are loaded. Any other is inactive."""
        self.require_systemd()
        listed = self.output(
            "systemctl", "list-units", "--all", "--plain", "--full", "--no-legend", *patterns
        )
        rows = map(str.split, listed.splitlines())
        return {row[0]: {"ActiveState": row[2], "SubState": row[3]} for row in rows if len(row) > 3}

    def is_active(self, unit: str) -> bool:
        return self.unit_properties(unit, "ActiveState")["ActiveState"] in ("active", "reloading")
