"""A script under the real `hostprep job run`, and the same script by itself."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from hostprep.node.supervisor.processes import kill_all, orphans
from hostprep.protocol.job_state import FILE_NAME, JobState
from tests.node.supervisor.harness import wait_for

_FOR_EVER = 3600  # the test's own time limit ends a wait
_LINES_SHOWN = 120


class Process:
    def __init__(self, command, folder, env):
        self._log = folder / f"{len(list(folder.glob('*.log')))}.log"
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                list(map(str, command)),
                cwd=folder,
                env=os.environ | env,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None, _FOR_EVER)
        assert condition(), f"it ended first, with status {self.process.returncode}"
        return self

    def wait(self, status=0):
        self.wait_until(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, f"it ended with status {self.process.returncode}"
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.wait()


class Job:
    """A folder with one job. It may be run again, and then goes on."""

    def __init__(self, folder, *files):
        self.folder, self.out, self._started = folder, folder / "out", []
        folder.mkdir()
        for file in files:
            shutil.copy(file, folder)

    def run(self, inherited=None, **settings):
        # Only one test keeps the preflight, so that a false alarm costs no other. Repairs would pause.
        usual = {"name": "gpu", "python": sys.executable, "output_dir": "out", "ignore_checks": ["all"]}
        (self.folder / "job.yaml").write_text(json.dumps(usual | {"repairs": 0} | settings))
        env = {"XDG_STATE_HOME": str(self.folder / "state"), **(inherited or {})}
        return self.start("-m", "hostprep", "job", "run", "job.yaml", env=env)

    def start(self, *arguments, env=None):
        """A Python in the job's folder. On the CPU, sums depend on the number of threads."""
        self._started.append(
            Process([sys.executable, *arguments], self.folder, {"OMP_NUM_THREADS": "1"} | (env or {}))
        )
        return self._started[-1]

    @property
    def state(self):
        paths = (folder / FILE_NAME for folder in self._state_dirs())
        return next((JobState.loads(path.read_bytes(), FILE_NAME) for path in paths if path.exists()), None)

    def close(self):
        """Its output is printed for pytest to show beside a failure."""
        for started in self._started:
            if started.process.poll() is None:
                started.process.kill()
            started.process.wait()
            print(
                f"-- {shlex.join(started.process.args[1:])}",
                *started.output.splitlines()[-_LINES_SHOWN:],
                sep="\n",
            )
        for folder in self._state_dirs():
            kill_all(lambda folder=folder: orphans(str(folder)))

    def _state_dirs(self) -> list[Path]:
        return list(self.folder.glob("state/hostprep/jobs/*"))
