"""One launch of the job's command, from its start until none of its processes is left."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import psutil

from hostprep.errors import HostprepError
from hostprep.node.supervisor import container, devices, hangs, processes, workspace
from hostprep.node.supervisor.failure import Ending, Failure
from hostprep.node.supervisor.kernel_watch import KernelWatch
from hostprep.node.supervisor.output import Relay, masked, say
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.signals import StopRequest
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.system.machine import Machine
from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.job_spec import JobSpec
from hostprep.runtime.startup import PINS_VARIABLE

_LEFTOVER_GRACE_SECONDS = 5
_LOOK_AROUND_SECONDS = 2
# An error that a script got over long before its end is not why it ended.
_RECENT_SECONDS = 300


class Others(Protocol):
    """Whoever watches the job's other ranks."""

    def trouble(self, quiet_seconds: float) -> Failure | None: ...

    def announce_hang(self, reason: str) -> None: ...

    def let_peers_dump_stacks(self) -> None: ...


class Attempt:
    def __init__(
        self,
        spec: JobSpec,
        gpus: list[devices.Gpu],
        record: StateStore,
        group: Others,
        stop: StopRequest,
        pause: Callable[[], None],
        safeguards: Safeguards | None = None,
    ) -> None:
        self.survivors: list[psutil.Process] = []
        self._spec = spec
        self._gpus = gpus
        self._record = record
        self._group = group
        self._stop = stop
        self._pause = pause
        self._safeguards = safeguards
        self._machine = Machine()
        self._channel = Channel(Path(spec.state_dir))
        self._descendants = processes.Descendants()
        self._hangs = hangs.HangWatch(spec.deadlines)
        self._secrets = workspace.read_secrets(spec)
        self._report: Heartbeat | None = None
        self._spared: Heartbeat | None = None
        self._interruption: Failure | None = None
        self._pids: set[int] = set()
        self._bereaved: list[psutil.Process] = []
        self._has_runtime = self._has_signalled = False
        self._next_look = self._last_read = self._before_last_step = 0.0
        self._stop_deadline: float | None = None

    def run(self) -> Ending:
        workspace.clear_build_locks(self._spec)
        safeguards = self._safeguards
        self._channel.open(
            self._record.runtime_config(has_links=bool(safeguards and safeguards.before_launch()))
        )
        if safeguards:
            safeguards.note_launch()
        self._kernel = kernel = KernelWatch(self._machine)
        child = self._launch()
        assert child.stdout is not None
        self._relay = relay = Relay(child.stdout, self._secrets.values())
        try:
            self._watch(child)
        finally:
            self.survivors = processes.kill_all(self._alive)
            container.remove(self._spec)
            self._descendants.reap(except_pid=child.pid)
            output = relay.finish()
        self._record.absorb_stages(self._channel.stages())
        self._read_report()
        if safeguards:
            safeguards.after_launch()
        status = -signal.SIGKILL if child.poll() is None else child.returncode
        status = status or -signal.SIGTERM * self._has_signalled  # it has not run to its end
        kernel.close()
        since, gpus = self._before_last_step, [gpu.address for gpu in self._gpus]
        said = kernel.lines_since(since, {child.pid, *self._pids}, gpus)
        for line in said[-20:] if status else ():
            say(f"kernel: {line}")
        end = relay.last_heard if self._interruption else time.monotonic()
        recent = relay.lines_since(max(since, end - _RECENT_SECONDS))
        has_vanished = list(self._channel.ranks().values()) == ["inside"]
        oom_kill = kernel.oom_kill_since(since)
        unfinished = None if status or self._interruption else self._why_unfinished()
        return Ending(
            status, self._report, output, recent, said, oom_kill, self._interruption, has_vanished, unfinished
        )

    def _why_unfinished(self) -> Failure | None:
        if self._channel.got_sigterm():
            return Failure("killed", "the script caught a SIGTERM and exited with status 0")
        return self._safeguards.why_unfinished() if self._safeguards else None

    def _launch(self) -> "subprocess.Popen[bytes]":
        spec = self._spec
        command, env = spec.command, workspace.environment(spec, self._secrets)
        if spec.pin and (pins := devices.pins(self._machine, self._gpus)):
            env[PINS_VARIABLE] = pins
            say(f"the ranks' NUMA nodes are {', '.join(pin.partition(':')[0] for pin in pins.split())}")
        if spec.image is not None:
            command, env = container.command(spec, env, self._machine), container.client_environment(env)
        try:
            return subprocess.Popen(
                command,
                cwd=spec.workdir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # a Ctrl-C must reach only the supervisor
            )
        except OSError as error:
            raise HostprepError(
                f"cannot run {error.filename or command[0]}: {error.strerror}",
                "Check the job's command, and that its user may run it.",
            ) from error

    def _alive(self) -> list[psutil.Process]:
        contained = processes.orphans(self._spec.state_dir) if self._spec.image else []
        return list({*self._descendants.alive(), *contained})

    def _watch(self, child: "subprocess.Popen[bytes]") -> None:
        """Return once whatever is left may be killed."""
        while child.poll() is None:
            if not self._keep_waiting(child):
                return
            if self._stop.made and not self._has_signalled and not self._ask_ranks_to_stop():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGTERM)
                self._has_signalled = True
        leftovers = self._alive()
        if self._has_signalled:  # a shell dies at once, while the program that it started may still be saving
            leftovers = [process for process in leftovers if _group_of(process.pid) != child.pid]
        processes.send(leftovers, signal.SIGTERM)
        grace = time.monotonic() + _LEFTOVER_GRACE_SECONDS
        while self._alive() and (self._has_signalled or time.monotonic() < grace):
            if not self._keep_waiting(child):
                return

    def _ask_ranks_to_stop(self) -> bool:
        """Whether the stop is in better hands than a signal's."""
        if self._report is None or self._report.stage != "training":
            # With the last steps in no checkpoint, the rest of the script may be all that keeps them.
            if self._has_runtime and self._record.unsaved_steps():
                self._spared = self._report  # which outlasts the ranks, whose launcher ends after them
            return self._report is not None and self._report == self._spared
        try:
            self._channel.request_stop()
        except OSError:
            return False
        return True

    def _keep_waiting(self, child: "subprocess.Popen[bytes]") -> bool:
        self._pause()
        if self._safeguards:
            self._safeguards.serve()
        self._read_report()
        self._record.refresh()
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + _LOOK_AROUND_SECONDS
            self._look_around(child)
        if self._report is not None and self._report.stage in ("stopped", "refused"):
            return False
        if hang := self._hangs.overdue(self._report, self._has_runtime, self._relay.last_heard):
            self._group.announce_hang(hang)
            return self._interrupt(Failure.of("hang", hang), with_stacks=True)
        if trouble := self._group.trouble(self._hangs.quiet_seconds):
            return self._interrupt(trouble, with_stacks=trouble.cause == "hang")
        if self._stop.made:
            self._stop_deadline = self._stop_deadline or now + self._spec.stop_timeout
            if self._stop.at_once or now > self._stop_deadline:
                say("killing the job" + ("" if self._stop.at_once else ", which did not stop in time"))
                return False
        return True

    def _interrupt(self, failure: Failure, with_stacks: bool) -> bool:
        self._interruption = failure
        say(failure.reason + "; its ranks:" * with_stacks)
        if with_stacks:
            for line in hangs.stacks(self._channel, self._alive()):
                say(line)
            self._group.let_peers_dump_stacks()
        return False

    def _look_around(self, child: "subprocess.Popen[bytes]") -> None:
        self._descendants.reap(except_pid=child.pid)
        self._kernel.look()
        ranks = self._channel.ranks()
        self._pids |= {*ranks, *(process.pid for process in self._descendants.alive())}
        alive = {process.pid: process for process in processes.with_ids(ranks)}
        self._has_runtime = bool(alive)
        # The launcher answers a rank's death with SIGTERM, which the others take for a stop that they can
        # never agree on. They have had since the last look to tell of their own errors.
        processes.send(self._bereaved, signal.SIGKILL)
        lost = [pid for pid in ranks if pid not in alive and ranks[pid] != "outside"]
        self._bereaved = [process for pid, process in alive.items() if lost and ranks[pid] == "inside"]
        for pid in lost if alive else ():
            self._channel.sign_in(pid, "outside")

    def _read_report(self) -> None:
        began, last = time.monotonic(), self._report
        if (report := self._channel.receive()) and report != last:
            if report.step != (last and last.step):
                self._before_last_step = self._last_read
            for name in ("refusal", "copy_problem"):
                setattr(report, name, masked(getattr(report, name), self._secrets.values()))
            self._report = report
            self._record.absorb_stages(self._channel.stages())
            self._record.absorb(report)
        self._last_read = began


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None
