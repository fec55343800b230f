"""Runs the real supervisor as a child process, as systemd or a shell would."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

from hostprep.node.supervisor.processes import kill_all, orphans
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import FILE_NAME, JobState

T = TypeVar("T")

MAIN = """
import sys
from hostprep.protocol.job_spec import JobSpec
from hostprep.node.supervisor import supervise
sys.exit(supervise(JobSpec.loads(sys.argv[1], "the test's job"), sys.argv[2]))
"""


def wait_for(condition: Callable[[], T], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def attempts(spec: JobSpec) -> int:
    """How often a stand-in job has been launched."""
    path = Path(spec.workdir, "attempts")
    return len(path.read_text()) if path.exists() else 0


class Supervised:
    def __init__(self, spec: JobSpec, token: str, env: dict[str, str], log: Path, python: list[str]) -> None:
        self.spec = spec
        self._log = log
        for folder in (spec.workdir, spec.state_dir):
            Path(folder).mkdir(parents=True, exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        with open(log, "w") as output:
            self.process = subprocess.Popen(
                [*python, "-c", MAIN, spec.dumps(), token],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=inherited | env,
                cwd=log.parent,
            )

    @property
    def output(self) -> str:
        return self._log.read_bytes().decode()

    @property
    def state(self) -> JobState:
        return JobState.loads(Path(self.spec.state_dir, FILE_NAME).read_bytes(), FILE_NAME)

    def wait(self, status: int = 0, seconds: float = 300) -> "Supervised":
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        assert self.process.returncode == status, self.output
        return self

    def wait_for_output(self, text: str, seconds: float = 300) -> "Supervised":
        wait_for(lambda: text in self.output or self.process.poll() is not None, seconds)
        assert text in self.output, self.output
        return self

    def wait_for_phase(self, phase: str, seconds: float = 120) -> JobState:
        def has_come() -> bool:
            return Path(self.spec.state_dir, FILE_NAME).exists() and self.state.phase == phase

        wait_for(lambda: has_come() or self.process.poll() is not None, seconds)
        assert has_come(), self.output
        return self.state

    def stop(self, number: int = signal.SIGTERM) -> "Supervised":
        self.process.send_signal(number)
        return self.wait()


class Supervisors:
    """Starts supervisors, and on leaving ends whatever is left of them and their jobs."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._started: list[Supervised] = []

    def start(
        self,
        spec: JobSpec,
        token: str = "first",
        env: dict[str, str] | None = None,
        python: list[str] | None = None,
    ) -> Supervised:
        log = self._logs / f"supervisor-{len(self._started)}.log"
        self._started.append(Supervised(spec, token, env or {}, log, python or [sys.executable]))
        return self._started[-1]

    def __enter__(self) -> "Supervisors":
        return self

    def __exit__(self, *_: object) -> None:
        for run in self._started:
            run.process.kill()
            run.process.wait()
            kill_all(lambda state_dir=run.spec.state_dir: orphans(state_dir))
