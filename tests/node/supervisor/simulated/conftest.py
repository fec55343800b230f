"""The real lifecycle, rendezvous, attempt and state store, over a fake clock, launcher and backend."""

import os
import threading
from pathlib import Path

import pytest

from hostprep.node.supervisor import lifecycle, outage_guard, output
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.rendezvous import Backend, MemberTable, OneNodeBackend
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import FILE_NAME, JobState
from tests.node.supervisor.simulated.clock import FakeClock, Killed, Timeline
from tests.node.supervisor.simulated.launcher import FakeLauncher

_this = threading.local()


class MemoryBackend(Backend):
    def __init__(self, table, names, rank, role):
        self._table, self.names, self.rank, self.role = table, names, rank, role

    def exchange(self, member):
        self.is_job_stopping = self._table.is_stopping()
        return self._table.exchange(self.rank, member)


class Member(MemberHost):
    def __init__(self, spec, commands, backend, timeline):
        self.clock = FakeClock(timeline)
        super().__init__(spec, FakeLauncher(commands, timeline))
        self.machine = Machine(spec.state_dir)  # which has no kernel log
        self.launches = self.launcher.launches
        self.faults = []  # what preflight finds
        self.shuts_down = False
        self.output, self.webhook = "", []
        self._backend, self._timeline = backend, timeline
        self._has_ended, self._error = True, None

    def obstacles(self, last_cause):
        return list(self.faults)

    def is_shutting_down(self):
        return self.shuts_down

    def start(self, token="first", unpaid=None):
        self.clock, self.stop.made, self._has_ended = FakeClock(self._timeline), False, False
        self._timeline.spawn(lambda: self._supervise(token, unpaid))
        return self

    def _supervise(self, token, unpaid):
        _this.member = self
        try:
            store = StateStore(self.spec, self.clock)
            Safeguards(self.spec, store).recover()
            if unpaid or store.start(token, "boot"):
                store.save()
                job = lifecycle.Lifecycle(self, store, self._backend)
                self.clock.repeat(lambda: self._guard(job), 1, None)
                job.run(Start.of(token).force, unpaid)
        except Killed:
            pass
        except Exception as error:
            self._error = error
        self.locks.close()
        self._has_ended = True

    def _guard(self, job):
        """What the supervisor's main thread does."""
        other, _this.member = getattr(_this, "member", None), self
        if not self._has_ended:
            job.guard.serve()
        _this.member = other
        return not self._has_ended

    @property
    def state(self):
        """As it is stored."""
        path = Path(self.spec.state_dir, FILE_NAME)
        return JobState.loads(path.read_bytes(), "") if path.exists() else JobState("stopped", "", "", 0)

    @property
    def causes(self):
        return [restart["cause"] for restart in self.state.history]

    @property
    def pauses(self):
        """Whole seconds between its launches."""
        return [int(b.began - a.ended) for a, b in zip(self.launches, self.launches[1:], strict=False)]

    def until(self, condition):
        deadline = self._timeline.now + 3600
        while not condition():
            assert self._timeline.now < deadline, self.output
            assert not self._has_ended, self._error or self.output
            self._timeline.sleep(0.5)
        return self

    def until_launched(self, count=1):
        return self.until(lambda: len(self.launches) >= count)

    def until_waiting(self):
        return self.until(lambda: self.state.phase == "waiting").state

    def run_for(self, seconds):
        self._timeline.sleep(seconds)
        return self

    def wait(self):
        self.until(lambda: self._has_ended)
        if self._error:
            raise self._error
        return self.state

    def ask_to_stop(self):
        self.stop.made = True
        return self

    def kill(self):
        self.clock.is_killed = True
        self.wait()
        return self


class Webhook:
    def __init__(self, spec):
        self._is_set = spec.webhook is not None

    def send(self, state):
        if self._is_set:
            _this.member.webhook.append((state.phase, state.cause))

    def finish(self):
        pass


@pytest.fixture
def members(tmp_path, job, monkeypatch):
    """Makes a job's members, each from its commands. They run only while the test waits."""
    timeline, made = Timeline(), []

    def write(text):
        _this.member.output += text

    monkeypatch.setattr(output, "_write", write)
    monkeypatch.setattr(lifecycle, "Webhook", Webhook)
    monkeypatch.setattr(outage_guard, "Webhook", Webhook)
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def make(*commands, shared=False, **changes):
        names = list("abc"[: len(commands)])
        table = MemberTable(len(names), FakeClock(timeline))
        table.is_stopping = lambda: shared and made[0].stop.made
        for rank, name in enumerate(names):
            folders = {key: tmp_path / name / key for key in ("workdir", "output_dir", "state_dir")}
            for folder in folders.values():
                folder.mkdir(parents=True)
            settings = {key: str(folder) for key, folder in folders.items()} | changes
            spec = job(hosts=names, rank=0 if shared else rank, runtime=False, webhook="HOOK", **settings)
            role = "peer" if not shared else "follower" if rank else "controller"
            backend = MemoryBackend(table, names, rank, role) if shared or names[1:] else OneNodeBackend()
            made.append(Member(spec, commands[rank], backend, timeline))
        return made

    yield make
    for member in made:
        member.kill()


@pytest.fixture
def started(members):
    return lambda *commands, **changes: [member.start() for member in members(*commands, **changes)]


@pytest.fixture
def alone(started):
    """Starts a job with one node."""
    return lambda *commands, **changes: started(commands, **changes)[0]
