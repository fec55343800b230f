"""One launch of the job's command, from its start until none of its processes is left."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node import causes
from hostprep.node.jobspec import JobSpec
from hostprep.node.supervisor import hangs, processes, workspace
from hostprep.node.supervisor.output import Relay, say
from hostprep.node.supervisor.record import Record
from hostprep.node.supervisor.signals import StopRequest
from hostprep.training.channel import Channel, Report

_LEFTOVER_GRACE_SECONDS = 5
_REAP_SECONDS = 10
_KEPT_LINES = 80


@dataclass(frozen=True)
class Ending:
    status: int  # negative for a signal
    report: Report | None
    output: list[str]
    hang: str | None = None

    @property
    def last_output(self) -> list[str]:
        return self.output[-_KEPT_LINES:]

    def describe(self) -> str:
        if self.hang:
            return self.hang
        how = f"the command exited with status {self.status}"
        if self.status < 0:
            how = f"the command died of signal {-self.status} ({signal.strsignal(-self.status)})"
        cause = causes.explain(self.output)
        return how if cause.name == causes.UNKNOWN.name else f"{cause.summary}, and {how}"


class Attempt:
    def __init__(self, spec: JobSpec, record: Record, stop: StopRequest, pause: Callable[[], None]) -> None:
        self._spec = spec
        self._record = record
        self._stop = stop
        self._pause = pause
        self._channel = Channel(Path(spec.state_dir))
        self._descendants = processes.Descendants()
        self._report: Report | None = None
        self._next_reap = 0.0
        self._deadline: float | None = None
        self._watch_for_hangs = hangs.HangWatch(spec.deadlines)
        self._hang: str | None = None

    def run(self) -> Ending:
        secrets = workspace.read_secrets(self._spec)
        workspace.clear_build_locks(self._spec)
        self._channel.clear()
        child = self._launch(workspace.environment(self._spec, secrets))
        assert child.stdout is not None
        self._relay = relay = Relay(child.stdout, secrets.values())
        try:
            self._watch(child)
        finally:
            processes.kill_all(self._descendants.alive)
            self._descendants.reap(except_pid=child.pid)
            output = relay.finish()
        self._read_report()
        return Ending(child.wait(), self._report, output, self._hang)

    def _launch(self, env: dict[str, str]) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                self._spec.command,
                cwd=self._spec.workdir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # a Ctrl-C must reach only the supervisor
            )
        except OSError as error:
            raise HostprepError(
                f"cannot run {error.filename or self._spec.command[0]}: {error.strerror}",
                "Check the job's command, and that its user may run it.",
            ) from error

    def _watch(self, child: "subprocess.Popen[bytes]") -> None:
        """Return once whatever is left may be killed."""
        signalled = False
        while child.poll() is None:
            if not self._keep_waiting(child):
                return
            if self._stop.made and not signalled and not self._ask_ranks_to_stop():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGTERM)
                signalled = True
        leftovers = self._descendants.alive()
        if signalled:  # a shell dies at once, while the program that it started may still be saving
            leftovers = [process for process in leftovers if _group_of(process.pid) != child.pid]
        processes.send(leftovers, signal.SIGTERM)
        grace = time.monotonic() + _LEFTOVER_GRACE_SECONDS
        while self._descendants.alive() and (signalled or time.monotonic() < grace):
            if not self._keep_waiting(child):
                return

    def _ask_ranks_to_stop(self) -> bool:
        if self._report is None or self._report.stage != "training":
            return False
        try:
            self._channel.request_stop()
        except OSError:
            return False
        return True

    def _keep_waiting(self, child: "subprocess.Popen[bytes]") -> bool:
        self._pause()
        self._read_report()
        self._record.refresh()
        now = time.monotonic()
        if now >= self._next_reap:
            self._descendants.reap(except_pid=child.pid)
            self._next_reap = now + _REAP_SECONDS
        if self._report is not None and self._report.stage in ("stopped", "refused"):
            return False
        if hang := self._watch_for_hangs.overdue(self._report, self._relay.last_heard):
            self._hang = hang
            for line in [f"{hang}; its ranks:", *hangs.stacks(self._channel, self._descendants.alive())]:
                say(line)
            return False
        if self._stop.made:
            self._deadline = self._deadline or now + self._spec.stop_timeout
            if self._stop.at_once or now > self._deadline:
                say("killing the job" + ("" if self._stop.at_once else ", which did not stop in time"))
                return False
        return True

    def _read_report(self) -> None:
        if report := self._channel.receive():
            self._report = report
            self._record.absorb(report)


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None
