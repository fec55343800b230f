"""A real Ray instance on the loopback of a network namespace, and a job that is submitted to it."""

import secrets
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hostprep.protocol.variables import STATE_DIR_VARIABLE
from tests.node.supervisor.harness import wait_for

PROGRAMS = Path(sys.executable).parent
DASHBOARD = "http://127.0.0.1:8265"


class Cluster:
    def __init__(self, lab, env):
        self._lab = lab
        self._env = env | {
            "PATH": f"{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": "",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": lab.folder,
            "RAY_memory_monitor_refresh_ms": "0",
        }

    @contextmanager
    def running(self):
        options = ["--node-ip-address=127.0.0.1", "--num-cpus=3", f"--object-store-memory={2**28}"]
        log = self._lab.folder / "ray.log"
        self._head = self.start(["ray", "start", "--head", "--block", *options], log)
        try:
            wait_for(lambda: "Ray runtime started" in log.read_text() or self._head.poll() is not None, 180)
            assert self._head.poll() is None, log.read_text()
            yield self
        finally:
            for process in (*self.processes(), self._head) if self._head.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._head.wait()

    def start(self, command, log, cwd=None):
        with log.open("w") as output:
            streams = {"stdout": output, "stderr": subprocess.STDOUT}
            return self._lab.popen(command, env=self._env | {"PYTHONUNBUFFERED": "1"}, cwd=cwd, **streams)

    def submit(self, exported, folder, name, *arguments):
        """By the very line that `job export` has printed."""
        words = shlex.split(exported.stdout.splitlines()[-1])
        words[3:3] = [f"--address={DASHBOARD}", f"--submission-id={name}"]
        log = folder.parent / f"{name}.log"
        return Submitted(self.start([*words, *arguments], log, cwd=folder), log)

    def stop(self, name):
        self._lab.run(["ray", "job", "stop", f"--address={DASHBOARD}", name], env=self._env, check=True)

    def processes(self):
        return psutil.Process(self._head.pid).children(recursive=True)

    def rank(self, number):
        for process in self.processes():
            with suppress(psutil.Error):
                if STATE_DIR_VARIABLE in (env := process.environ()) and env.get("RANK") == str(number):
                    return process
        return None


class Submitted:
    def __init__(self, process, log):
        self._process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        wait_for(lambda: condition() or self._process.poll() is not None, 600)
        assert self._process.poll() is None, self.output

    def wait(self, status=0):
        assert self._process.wait(600) == status, self.output
        return self
