"""The real lifecycle, rendezvous, attempt and state store, over a fake clock, launcher and backend."""

import threading
from pathlib import Path

from hostprep.node.supervisor import lifecycle
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.rendezvous import Backend
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import FILE_NAME, JobState
from tests.node.supervisor.simulated.clock import FakeClock, Killed
from tests.node.supervisor.simulated.launcher import FakeLauncher

this = threading.local()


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
        this.member = self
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
        other, this.member = getattr(this, "member", None), self
        if not self._has_ended:
            job.guard.serve()
        this.member = other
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
            this.member.webhook.append((state.phase, state.cause))

    def send_news(self, state, cause, text, **more):
        this.member.webhook.append((cause, text))

    def finish(self):
        pass
