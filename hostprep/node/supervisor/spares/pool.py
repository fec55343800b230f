"""A job's members and spares, as one of them sees the others. docs/architecture.md says why this is safe."""

import math
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hostprep.atomic import replace_on_any_disk
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.signed import TIMEOUT_SECONDS
from hostprep.node.supervisor.spares.choice import dispensable, successors
from hostprep.node.supervisor.spares.exchange import Exchange
from hostprep.node.supervisor.spares.host_state import HostState, Stage, Urgency
from hostprep.node.system.machine import describe
from hostprep.protocol.assignment import FILE_NAME, STARTING, Assignment, SpareState
from hostprep.protocol.job_spec import JobSpec, Replacement
from hostprep.protocol.job_state import ENDED, End
from hostprep.wording import duration_text

# Shares of the grace: for a member's ranks to end, for its copies, and before the others count on that.
_LEASE, _LAST_WRITE, _HOLD = 0.6, 0.8, 0.9
_EXCHANGE_SECONDS = (0.5, 5)  # at the least, and at the most
# After a partition, hosts come back into reach one by one.
_SETTLE_SECONDS = 60
_FAREWELL_SECONDS = 5
SILENT = "it does not answer"
LEFT_OUT = "it is left out, having lost its rank twice"
_HAVE_LEFT = {"stopped": "it is stopped", "interrupted": "it has shut down"}


class NoSpares:
    """Of a job whose ranks stay where they are."""

    def awaited(self) -> str | None:
        """What keeps this member from being sure that its rank is still its own."""
        return None

    def lapse(self) -> Failure | None:
        """Why its ranks have to end now, since they may soon be another host's."""
        return None

    def report(self, source: str, problem: str, patience: float = math.inf) -> None:
        """A member gives its rank up once the problem has lasted for `patience`, or for the whole grace."""

    def ready_spares(self) -> list[str]:
        """Those that take a rank by themselves."""
        return []

    def missing(self) -> list[str]:
        return []

    def stopped(self) -> list[str]:
        """Members that somebody has stopped, which a spare must not undo."""
        return []


@dataclass
class _Peer:
    """The times are those at which this host began a call that was answered, but for `answered`."""

    heard: float
    answered: float  # when this host last let it believe in the assignment that both had
    confirmed: float = -math.inf
    state: HostState | None = None
    told: Stage = ""
    sooner: threading.Event = field(default_factory=threading.Event)


class Pool(NoSpares):
    """It acts on the assignment that it began with. Once it knows a later one, the supervisor starts anew."""

    def __init__(self, spec: JobSpec, assignment: Assignment, exchange: Exchange, clock: Clock) -> None:
        self.assignment = assignment
        self.has_moved = False
        self.run: Callable[[], dict[str, Any]] = dict
        self.were_stopped: list[str] = []  # as far as this host knew before its supervisor began
        self.grace = grace = spec.deadlines.get("replace") or math.inf
        self._spec, self._name, self._exchange, self._clock = spec, spec.host, exchange, clock
        self._interval = min(max(grace / 20, _EXCHANGE_SECONDS[0]), _EXCHANGE_SECONDS[1])
        self.fresh_seconds = 2 * self._interval + TIMEOUT_SECONDS
        self._began = now = clock.monotonic()
        self._peers = {host: _Peer(now, now) for host in spec.pool if host != spec.host}
        self._problems: dict[str, tuple[str, float, float]] = {}  # each with its beginning and its patience
        self._since: dict[str, float] = {}
        self._end: End | None = None
        self._is_open = False
        self._lock = threading.RLock()

    def open(self) -> None:
        self._is_open = True
        self._clock.repeat(self._think, self._interval, threading.Event())
        for host, peer in self._peers.items():
            self._clock.repeat(partial(self._call, host), self._interval, peer.sooner)

    def leave(self, phase: End) -> None:
        """Stay until the spares can know."""
        self._end, deadline = phase, self._clock.monotonic() + _FAREWELL_SECONDS
        self._call_all()
        while self._clock.monotonic() < deadline and any(map(self._is_yet_to_hear, self._spec.spares)):
            self._clock.sleep(0.05)
        self._is_open = False

    def awaited(self) -> str | None:
        if self.has_moved:
            return "the job's ranks have been given out anew"
        if unsure := self._unconfirmed(min(self.fresh_seconds, _LEASE * self.grace)):
            return "waiting for " + "; ".join(f"{host}, which {self._doubt(host)}" for host in unsure[:4])
        if former := self.assignment.unreleased:
            return f"waiting until the ranks on {', '.join(former)} have ended"
        return None

    def lapse(self) -> Failure | None:
        if self.has_moved:
            return Failure("peer", "the job's ranks have been given out anew")
        if unsure := self._unconfirmed(lease := _LEASE * self.grace):
            silence = f"{unsure[0]} has been silent for {duration_text(lease)}"
            return Failure("peer", f"{silence}, and a spare may soon take a rank (deadlines.replace)")
        return None

    def is_past_last_write(self) -> bool:
        """Once the job has ended on a member, nobody takes a rank."""
        has_ended = any(state.stage in ("failed", "finished") for state in self.last_words().values())
        return not has_ended and bool(self._unconfirmed(_LAST_WRITE * self.grace))

    def report(self, source: str, problem: str, patience: float = math.inf) -> None:
        with self._lock:
            since = self._problems.pop(source, ("", self._clock.monotonic(), 0))[1]
            if problem:
                self._problems[source] = problem, since, patience

    def ready_spares(self) -> list[str]:
        ready = [each["host"] for each in self.spare_states() if not each["problem"]]
        automatic = [host for host in ready if host not in self._spec.by_hand]
        return sorted(automatic, key=lambda host: self.assignment.offences.get(host, 0))

    def missing(self) -> list[str]:
        in_reach = self.in_reach()
        return [host for host in self.assignment.hosts if host not in in_reach]

    def stopped(self) -> list[str]:
        stages = dict.fromkeys(self.were_stopped, "stopped")
        stages |= {host: state.stage for host, state in self.last_words().items()}
        return [host for host in self._spec.hosts if stages.get(host) == "stopped"]

    def spare_states(self) -> list[SpareState]:
        in_reach = self.in_reach()

        def problem(host: str) -> str:
            if self.assignment.is_left_out(host):
                return LEFT_OUT
            if host in in_reach:
                return in_reach[host].problem
            state = self._peers[host].state if host in self._peers else None
            is_early = self._clock.monotonic() - self._began < self.fresh_seconds
            return _HAVE_LEFT.get(state.stage if state else "", STARTING if is_early else SILENT)

        spares = (host for host in self._spec.pool if host not in self.assignment.hosts)
        return [SpareState(host=host, problem=problem(host)) for host in spares]

    def in_reach(self) -> dict[str, HostState]:
        """The hosts that have this one's assignment, itself among them."""
        own = self._own_state()
        states = {host: state for host in own.hears if (state := self._peers[host].state)}
        return states | {self._name: own}

    def last_words(self) -> dict[str, HostState]:
        """Of the members, however long ago."""
        states = {host: self._peers[host].state for host in self._spec.hosts if host != self._name}
        return {host: state for host, state in states.items() if state}

    def _own_state(self) -> HostState:
        with self._lock:
            now, assignment = self._clock.monotonic(), self.assignment
            stage: Stage = "leaving" if self.has_moved else "holding" if assignment.unreleased else ""
            problems = [
                (self._urgency(now - since, most), text) for text, since, most in self._problems.values()
            ]
            order = ("at once", "overdue", "")
            urgency, problem = min(problems, key=lambda each: order.index(each[0]), default=("", ""))
            silences = {host: now - peer.heard for host, peer in self._peers.items()}
            hears = [
                host
                for host, peer in self._peers.items()
                if silences[host] <= self.fresh_seconds and self._agrees(peer.state, ("", "holding"))
            ]
            overdue = [host for host, silence in silences.items() if silence >= self.grace]
            stage, stopped = self._end or stage, self.stopped()
            return HostState(assignment, stage, problem, urgency, hears, overdue, stopped, self.run())

    def _urgency(self, lasted: float, patience: float) -> Urgency:
        return "at once" if lasted >= patience else "overdue" if lasted >= self.grace else ""

    def _agrees(self, state: HostState | None, stages: Collection[Stage]) -> bool:
        return state is not None and state.assignment.order == self.assignment.order and state.stage in stages

    def _unconfirmed(self, seconds: float) -> list[str]:
        now, others = self._clock.monotonic(), (host for host in self._spec.hosts if host != self._name)
        return [host for host in others if now - self._peers[host].confirmed > seconds]

    def _doubt(self, host: str) -> str:
        peer = self._peers[host]
        if peer.state and peer.state.stage in ENDED:
            return _HAVE_LEFT.get(peer.state.stage, f"it has {peer.state.stage}").removeprefix("it ")
        is_heard = peer.state and self._clock.monotonic() - peer.heard <= self.fresh_seconds
        return "is not ready" if is_heard else "is silent"

    def _is_yet_to_hear(self, host: str) -> bool:
        peer = self._peers.get(host)
        if peer is None or self._spec.is_spare or peer.told == self._end:
            return False
        has_left = peer.state is not None and peer.state.stage in ENDED
        return not has_left and self._clock.monotonic() - peer.heard < 4 * self.fresh_seconds

    def _call_all(self) -> None:
        for peer in self._peers.values():
            peer.sooner.set()

    def _call(self, host: str) -> bool:
        peer, began, own = self._peers[host], self._clock.monotonic(), self._own_state()
        with suppress(OSError):
            state = self._exchange.call(host, own)
            with self._lock:
                self._absorb(host, state)
                peer.told = own.stage
                # One that has left cannot launch, and one that cannot keep up is as good as silent.
                peer.heard = began if self._agrees(state, ("", "holding")) else peer.heard
                peer.confirmed = began if self._agrees(state, [""]) else peer.confirmed
        return self._is_open

    def _answer(self, host: str, state: HostState) -> HostState:
        with self._lock:
            peer, now = self._peers[host], self._clock.monotonic()
            if not self._agrees(peer.state, [state.stage]) and self._agrees(state, [state.stage]):
                peer.sooner.set()
            self._absorb(host, state)
            own = self._own_state()
            peer.told, peer.answered = own.stage, peer.answered if self.has_moved else now
            return own

    def _absorb(self, host: str, state: HostState) -> None:
        self._peers[host].state, theirs = state, state.assignment
        if theirs.order > self.assignment.order and theirs.fits(self._spec):
            self._adopt(theirs)
        if theirs.order >= self.assignment.order and state.stage != "leaving":
            self._release([host])

    def _adopt(self, later: Assignment) -> None:
        """On disk before anyone hears of it, or a reboot could bring an earlier one back."""
        now, mates = self._clock.monotonic(), () if self._spec.is_spare else self._spec.hosts
        leased = [
            host
            for host in mates
            if host != self._name and now - self._peers[host].answered < _HOLD * self.grace
        ]
        if self._keep(replace(later, unreleased=sorted({*self.assignment.unreleased, *leased}))):
            self.has_moved = True
            self._call_all()

    def _release(self, hosts: Collection[str]) -> None:
        left = [host for host in self.assignment.unreleased if host not in hosts]
        if left != self.assignment.unreleased and self._keep(replace(self.assignment, unreleased=left)):
            self._call_all()

    def _keep(self, assignment: Assignment) -> bool:
        try:
            replace_on_any_disk(Path(self._spec.state_dir, FILE_NAME), assignment.dumps().encode())
        except OSError as error:
            self.report("disk", f"it cannot write to {self._spec.state_dir}: {describe(error)}")
            return False
        self.report("disk", "")
        self.assignment = assignment
        return True

    def _think(self) -> bool:
        self.report("port", self._exchange.listen(self._answer))
        with self._lock:
            if not (self.has_moved or self._end):
                if self._clock.monotonic() - self._began >= _HOLD * self.grace:
                    self._release(self.assignment.unreleased)
                if not self._spec.is_spare:
                    self._propose()
        return self._is_open

    def _propose(self) -> None:
        members, spares, states = self.assignment.hosts, self.ready_spares(), self.in_reach()
        present = [host for host in members if host in states]
        chosen = successors(members, spares, states, dispensable(members, states))
        could_launch = self._lasted("could launch", bool(successors(members, spares, states, members)))
        is_urgent = all(host in states and states[host].urgency == "at once" for host in chosen)
        is_due = bool(chosen) and (is_urgent or could_launch >= min(self.grace / 2, _SETTLE_SECONDS))
        # Members take turns, so that one proposal is the usual case.
        if self._lasted("due", is_due) >= 2 * self._interval * min(present.index(self._name), 4):
            made = [self._replacement(old, new, states.get(old)) for old, new in chosen.items()]
            self._adopt(self.assignment.after(made))

    def _lasted(self, condition: str, holds: bool) -> float:
        if not holds:
            self._since.pop(condition, None)
            return -math.inf
        now = self._clock.monotonic()
        return now - self._since.setdefault(condition, now)

    def _replacement(self, old: str, new: str, state: HostState | None) -> Replacement:
        if state:
            reason = state.problem if state.urgency else "it could not reach all the other nodes"
        else:
            # If this host has started anew meanwhile, it was another that waited out the grace.
            silence = max(self._clock.monotonic() - self._peers[old].heard, self.grace)
            reason = f"it had been gone for {duration_text(silence)}"
        rank = self.assignment.hosts.index(old)
        return Replacement(time=self._clock.wall(), old=old, new=new, rank=rank, reason=reason)
