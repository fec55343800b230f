"""A job that was started with --queue waits for its turn on this node, and then on its others."""

from contextlib import suppress
from functools import partial

from hostprep.errors import HostprepError
from hostprep.node.jobs import queue
from hostprep.node.probe import nvml
from hostprep.node.supervisor.failure import NO_FAILURE, Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.rendezvous import Rendezvous
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.waits import Waits
from hostprep.node.system.deadline import within
from hostprep.node.top.gpus import gpu_samples
from hostprep.protocol.job_spec import Start
from hostprep.protocol.queue import QUEUED
from hostprep.protocol.resource_locks import holder_of
from hostprep.wording import some_of

_LOOK_SECONDS = 2
_SECOND_THOUGHT_SECONDS = 10
# A desktop's or a monitor's context on a GPU is smaller.
_BUSY_BYTES = 2**30


class TurnLostError(Exception):
    """Another job comes first after all. The supervisor ends, to free its GPUs and ports, and queues anew."""


class Turn:
    def __init__(self, host: MemberHost, store: StateStore) -> None:
        self._host, self._spec, self._store, self._entry = host, host.spec, store, host.queue_entry
        self._before = NO_FAILURE if store.state.is_queued else store.noted()
        self._has_come = self._entry is None
        self._next_thought = 0.0

    def show_at_start(self) -> None:
        """Before the unit counts as started, so that a queued job never shows as running."""
        if self._has_come:
            return
        others = [host for rank, host in enumerate(self._spec.hosts) if rank != self._spec.rank]
        reason = self._obstacle() or (self._store.state.is_queued and others and _elsewhere(others))
        self._store.state.is_queued = bool(reason)
        self._store.enter(*(("waiting", self._why(reason)) if reason else ("running", self._before)))

    def wait(self, waits: Waits, rendezvous: Rendezvous) -> None:
        """The rendezvous opens only then, since the job ahead may have the same port."""
        state = self._store.state
        while not self._has_come and (reason := self._obstacle()):
            state.is_queued = True
            waits.show(self._why(reason), is_news=False)
            waits.pause(_LOOK_SECONDS)
        while state.is_queued and not rendezvous.open() and (unheard := rendezvous.unheard()):
            waits.show(self._why(_elsewhere(unheard)), is_news=False)
            waits.idle()
            self.think_again()
        if state.is_queued:
            state.is_queued = False
            self._store.enter("running", self._before)
        self._has_come = True

    def think_again(self) -> None:
        """While it waits for its peers. Two jobs must not each hold a node that the other waits for."""
        now = self._host.clock.monotonic()
        if self._entry and now >= self._next_thought:
            self._next_thought = now + _SECOND_THOUGHT_SECONDS
            with suppress(HostprepError):
                if ahead := queue.job_ahead(self._host.machine, self._spec.name, self._entry):
                    self.give_up(f"it is behind job {ahead}")

    def give_up(self, reason: str) -> None:
        """Returns only if the job is in no queue."""
        if self._entry:
            self._store.state.is_queued = True
            self._store.enter("waiting", self._why(reason))
            raise TurnLostError(reason)

    def _why(self, reason: str) -> Failure:
        remedy = f"It starts by itself. `hostprep job stop {self._spec.name}` takes it out of the queue."
        return Failure(QUEUED, reason, remedy)

    def _obstacle(self) -> str | None:
        assert self._entry is not None
        needs = self._entry["needs"]
        return self.obstacle([need.removeprefix("GPU ") for need in needs if need.startswith("GPU ")])

    def obstacle(self, gpus: list[str]) -> str | None:
        """What else is at work on this node, or comes first."""
        machine = self._host.machine
        try:
            if self._entry and (ahead := queue.job_ahead(machine, self._spec.name, self._entry)):
                held = f", which keeps its turn for a pause or a restart until `hostprep job stop {ahead}`"
                return f"it is behind job {ahead}" + (held if queue.is_held(machine, ahead) else "")
        except HostprepError as error:
            return f"the jobs before it cannot be seen: {error.message}"
        for gpu in gpus:
            if holder := holder_of(f"gpu/{gpu}"):
                return f"{holder} has GPU {gpu}"
        if gpus and not Start.of(self._store.state.start_token).force and (user := self._other_user(gpus)):
            return user
        # The job ahead may have ended for that reason alone.
        return "the machine is shutting down" if self._host.is_shutting_down() else None

    def _other_user(self, gpus: list[str]) -> str | None:
        """GPUs that cannot be read are for the health checks to tell of."""
        with suppress(HostprepError):
            found, _ = within(
                2 * nvml.DEADLINE, "NVML", partial(gpu_samples, self._host.machine, nvml.DEADLINE)
            )
            for gpu in (gpu for gpu in found if str(gpu["index"]) in gpus):
                for process in gpu["processes"] or ():
                    is_large = process["memory"] is None or process["memory"] >= _BUSY_BYTES
                    if is_large and process["job"] != self._spec.name:
                        name = process["name"] or "a process"
                        return f"{name} (pid {process['pid']}) is using GPU {gpu['index']}"
        return None


def _elsewhere(hosts: list[str]) -> str:
    return f"its turn has come here, but not on {some_of(hosts)}, unless that is down"
