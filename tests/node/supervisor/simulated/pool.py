"""The real supervision of members and spares, on hosts that crash and a network that fails."""

import itertools
import json
from dataclasses import replace

from hostprep.node.jobs.placement import Placement
from hostprep.node.supervisor.rendezvous import Backend, MemberTable, OneNodeBackend
from hostprep.node.supervisor.spares.host_state import HostState
from hostprep.node.supervisor.spares.pool import Pool
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.supervision import MovedError, Supervision
from hostprep.node.system.machine import Machine
from tests.node.supervisor.simulated.clock import FakeClock, Killed
from tests.node.supervisor.simulated.launcher import idles
from tests.node.supervisor.simulated.member import Member, this

GRACE = 30
_RESTART_SECONDS = 3  # the unit's


class CoarseClock(FakeClock):
    """Whole seconds are fine enough here, and ten times as quick."""

    is_blocked = False  # as a thread is on a dead mount

    def sleep(self, seconds):
        super().sleep(max(seconds, 1))
        while self.is_blocked:
            super().sleep(1)

    def repeat(self, action, seconds, sooner):
        super().repeat(action, max(seconds, 1), sooner)


class Network:
    def __init__(self, hosts):
        self.lost_calls, self.lost_answers = set(), set()  # by caller and callee
        self._hosts = hosts

    def cut(self, side, other_side):
        self.lost_calls |= {*itertools.product(side, other_side), *itertools.product(other_side, side)}

    def heal(self):
        self.lost_calls, self.lost_answers = set(), set()

    def links(self, first, second):
        return not {(first, second), (second, first)} & (self.lost_calls | self.lost_answers)

    def call(self, caller, callee, answer):
        """`answer` gets the host that is called, and returns None if nothing listens there."""
        is_heard = (caller, callee) not in self.lost_calls and self._hosts[callee].is_listening
        reply = answer(self._hosts[callee]) if is_heard else None
        if reply is None or (caller, callee) in self.lost_answers:
            raise OSError("timed out")
        return reply


class Links(Backend):
    """A host's rendezvous, and its exchange with the others of the pool."""

    def __init__(self, spec, network, clock):
        self.names, self.rank, self._name, self._network = spec.hosts, spec.rank, spec.host, network
        self.table = self.answer = None
        self._clock = clock

    def open(self):
        self.table = self.table or MemberTable(len(self.names), self._clock)

    def exchange(self, member):
        def answer(first):
            links = first.links
            return (
                links.table and links.table.exchange(self.rank, member) if links.names == self.names else None
            )

        return self._network.call(self._name, self.names[0], answer)

    def listen(self, answer):
        self.answer = answer
        return ""

    def call(self, host, own):
        return self._network.call(
            self._name, host, lambda it: it.links.answer and it.links.answer(self._name, own)
        )


class WireLinks(Links):
    def call(self, host, own):
        def through_json(state):
            return HostState.decoded(json.loads(json.dumps(state.encoded())))

        return through_json(super().call(host, through_json(own)))


class Host(Member):
    def __init__(self, deployed, cluster):
        super().__init__(deployed, [cluster.watched], None, cluster.timeline)
        self.name, self.deployed, self._cluster = deployed.host, deployed, cluster
        self.is_up = self.is_listening = False
        self.token, self._boots = "first", 0

    def in_background(self, background, task):
        task()

    def kill_job(self):
        if self.launches:
            self.launcher.sweep()

    def boot(self):
        if not self.is_up:
            self.is_up, self._boots = True, self._boots + 1
            self._start_unit(self._boots)

    def crash(self):
        self.is_up = False
        self._end_supervisor()

    def shut_down(self):
        self.shuts_down = self.stop.made = True

    def _end_supervisor(self):
        self.clock.is_killed, self.is_listening, self.has_ranks = True, False, False
        self.kill_job()
        self.locks.close()

    def _start_unit(self, boot):
        if self.is_up and boot == self._boots:
            self.clock = clock = CoarseClock(self._timeline)
            self.stop.made = self.shuts_down = self._has_ended = False
            self._timeline.spawn(lambda: self._run_supervisor(clock))

    def _run_supervisor(self, clock):
        this.member = self
        try:
            if not clock.is_killed:
                self._supervise_once(clock)
        except Killed:
            pass
        except Exception as error:
            self._cluster.errors.append(error)

    def _supervise_once(self, clock):
        placement = Placement(self.deployed, Machine())
        self.spec, self.assignment = placement.spec, placement.assignment
        self.links = self._cluster.links(self.spec, self._cluster.network, clock)
        backend = self.links if self.spec.hosts[1:] else OneNodeBackend()
        pool = Pool(self.spec, self.assignment, self.links, clock)
        supervision = Supervision(self, StateStore(self.spec, clock), backend, placement, pool)
        if supervision.begin(self.token, f"boot {self._boots}"):
            self.is_listening, is_running = True, [True]
            clock.repeat(lambda: bool(is_running) and self._serve(supervision), 1, None)
            phase, _ = supervision.run()
            is_running.clear()
            supervision.leave(phase)
        self._end_supervisor()
        self.is_up = not self.shuts_down

    def _serve(self, supervision):
        other, this.member = getattr(this, "member", None), self
        try:
            supervision.serve()
        except MovedError:
            self._end_supervisor()
            self._timeline.after(_RESTART_SECONDS, lambda boot=self._boots: self._start_unit(boot))
        this.member = other
        return True

    @property
    def rank(self):
        """While it has ranks."""
        return self.launches[-1].spec.rank if self.launcher.has_processes() else None


class Cluster:
    """Its ranks notice nothing by themselves, so only the supervisors can keep two launches apart."""

    def __init__(self, folder, job, timeline, nodes, spares, changes):
        names = list("abcdefgh"[: nodes + spares])
        self.timeline, self.size, self.hosts, self.errors = timeline, nodes, {}, []
        self.network, self.links = Network(self.hosts), changes.pop("links", WireLinks)
        self.command, token = changes.pop("command", idles), changes.pop("token", "first")
        self.by_hand = names[2 * nodes - 1 :]
        changes = {"deadlines": {"replace": GRACE, "peer": 120}, "retries": 99, "repairs": 99} | changes
        spec = job(hosts=names[:nodes], runtime=False, resumes_itself=True, webhook="HOOK", **changes)
        spec = replace(spec, spares=names[nodes:], by_hand=self.by_hand, deployment="1", rank_mark="4242")
        for name in names:
            folders = {key: folder / name / key for key in ("workdir", "output_dir", "state_dir")}
            for each in folders.values():
                each.mkdir(parents=True)
            own = {key: str(each) for key, each in folders.items()}
            template = {"env": {"HOSTPREP_NODE_RANK": "4242"}, "files": {}}
            self.hosts[name] = Host(replace(spec, host=name, template=template, **own), self)
            self.hosts[name].token = token
            self.hosts[name].boot()

    def __getitem__(self, name):
        return self.hosts[name]

    def watched(self, process):
        """Every launch's command."""
        own = self.hosts[process.spec.host].assignment.order
        for other in self.hosts.values():
            if other.rank is not None and other.assignment.order != own:
                self.errors.append(f"{process.spec.host} launches under {own}, and {other.name} still runs")
        return (yield from self.command(process))

    @property
    def ranks(self):
        """The hosts that have ranks, in the order of those."""
        running = (host for host in self.hosts.values() if host.rank is not None)
        return "".join(host.name for host in sorted(running, key=lambda host: host.rank))

    def run_for(self, seconds):
        self.timeline.sleep(seconds)
        assert not self.errors, self.logs()
        return self

    def comes_to(self, condition, seconds=10 * GRACE):
        """How long it took, or None."""
        began = self.timeline.now
        while not condition():
            if self.timeline.now - began > seconds:
                return None
            self.run_for(1)
        return self.timeline.now - began

    def until(self, condition):
        took = self.comes_to(condition)
        assert took is not None, self.logs()
        return took

    def until_on(self, ranks):
        return self.until(lambda: self.ranks == ranks)

    def logs(self):
        return "\n".join(
            [*map(repr, self.errors), *(f"{it.name}:\n{it.output}" for it in self.hosts.values())]
        )
