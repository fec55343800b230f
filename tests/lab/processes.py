"""Runs commands and waits for conditions."""

import contextlib
import os
import shlex
import signal
import subprocess
import time


class CommandFailed(subprocess.CalledProcessError):
    """Shows what the command printed, which the standard error leaves out."""

    def __str__(self):
        output = (self.stdout[-3000:] + self.stderr[-3000:]).rstrip()
        command = shlex.join(self.cmd)
        if len(command) > 400:
            command = f"{command[:40]} ... {command[-300:]}"
        return f"{command} exited with {self.returncode}:\n{output}"


def start(argv, **options):
    """Start a command in a session of its own, where it can neither prompt nor receive our Ctrl-C."""
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "errors": "replace",
        "start_new_session": True,
    }
    return subprocess.Popen([str(word) for word in argv], **defaults | options)


def run(argv, *, check=True, timeout=120, input=None, **options):
    """Run a command to its end. A timeout or an interruption kills its whole process group."""
    stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
    with start(argv, stdin=stdin, **options) as process:
        try:
            stdout, stderr = process.communicate(input, timeout)
        except BaseException:
            kill(-process.pid)
            raise
    if check and process.returncode:
        raise CommandFailed(process.returncode, process.args, stdout or "", stderr or "")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def kill(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def wait_until(predicate, timeout, what):
    """Return the predicate's first truthy value; `what` completes "waiting for ..." in the failure."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := predicate()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"gave up after {timeout:g} s of waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return value
