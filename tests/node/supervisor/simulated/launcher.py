"""Commands without processes. A command is a generator: it yields seconds to pass, and returns its status."""

import signal
from pathlib import Path

from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import Heartbeat

PID = 7


def exits(status=0, saying="", after=0):
    def command(process):
        yield after
        process.say(saying)
        return status

    return command


def fails(saying="", after=0):
    return exits(1, saying, after)


def idles(process):
    yield 10**6


def saves_on_request(process):
    process.seal(4)
    while not process.channel.stop_requested():
        yield 0.5
    yield 3
    process.seal(7, "stopped")
    yield from idles(process)


class Process:
    """It also stands in for the relay of its output."""

    def __init__(self, command, spec, timeline):
        self.spec, self.channel = spec, Channel(Path(spec.state_dir))
        self.began = self.last_heard = timeline.now
        self.status = self.ended = None
        self.heeds_sigterm, self.got_sigterm = True, False
        self._timeline, self._lines, self._steps = timeline, [], command(self)
        timeline.after(0, self._go_on)

    def say(self, line):
        if line:
            self.last_heard = self._timeline.now
            self._lines.append((self.last_heard, line))

    def seal(self, step, stage="training"):
        checkpoint = Path(self.spec.output_dir, f"checkpoint-{step}")
        checkpoint.mkdir(exist_ok=True)
        self.channel.send(Heartbeat(stage, step=step, checkpoint=str(checkpoint)))

    def end(self, status):
        if self.status is None:
            self.status, self.ended = status, self._timeline.now

    def lines_since(self, moment):
        return [line for heard, line in self._lines if heard >= moment]

    def finish(self):
        return self.lines_since(0)

    def _go_on(self):
        try:
            if self.status is None:
                self._timeline.after(next(self._steps), self._go_on)
        except StopIteration as stop:
            self.end(stop.value or 0)


class FakeLauncher:
    """Starts the commands in turn, and the last one from then on."""

    is_warm = False

    def __init__(self, commands, timeline):
        self.launches = []
        self.unkillable = set()
        self._commands, self._timeline = commands, timeline

    def start(self, spec, gpus, secrets):
        command = self._commands[min(len(self.launches), len(self._commands) - 1)]
        self.launches.append(Process(command, spec, self._timeline))
        return self.launches[-1]

    def keep_standby(self, ranks):
        return 0

    def dismiss_standby(self):
        pass

    def status(self):
        return self.launches[-1].status

    def pids(self):
        return {PID}

    def running(self, pids):
        return set(pids) & (self.unkillable | ({PID} if self.has_processes() else set()))

    def has_processes(self):
        return any(process.status is None for process in self.launches)

    def stacks(self, channel):
        return ["the ranks' stacks"]

    def terminate(self):
        if (process := self.launches[-1]).status is None:
            process.got_sigterm = True
            if process.heeds_sigterm:
                process.end(-signal.SIGTERM)

    def kill(self, pids):
        if PID in pids:
            self.sweep()

    def sweep(self):
        self.launches[-1].end(-signal.SIGKILL)
        return set(self.unkillable)

    def sweep_orphans(self):
        return set()
