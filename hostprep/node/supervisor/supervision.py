"""One start of the supervisor: as a member or as a spare, and what its main thread does meanwhile."""

from hostprep.node.jobs.placement import Placement
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.lifecycle import Lifecycle
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.rendezvous import Backend
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.spares.news import News
from hostprep.node.supervisor.spares.pool import Pool
from hostprep.node.supervisor.spares.waiting import Spare
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.turn import Turn
from hostprep.protocol.assignment import SPARE, in_words
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import ACTIVE, End

_ADDRESS_SECONDS = 2


class MovedError(Exception):
    """The job has, or may soon have, other hosts or addresses. Only an exit ends all of its threads."""


class Supervision:
    def __init__(
        self, host: MemberHost, store: StateStore, backend: Backend, placement: Placement, pool: Pool | None
    ) -> None:
        self._host, self._spec, self._store = host, host.spec, store
        self._backend, self._placement, self._pool = backend, placement, pool
        self._news = News(host.spec, store, pool, host.clock)
        self._next_look = 0.0
        self._is_forced = False
        if pool:
            host.pool, pool.run = pool, store.run_facts

    def begin(self, start_token: str, boot_id: str) -> bool:
        """Whether this start is meant to run the job."""
        host, store = self._host, self._store
        if self._pool and start_token == store.state.start_token:
            self._pool.were_stopped = store.state.stopped_nodes
        if self._spec.is_spare:
            assert self._pool is not None
            if runs := store.start(start_token, boot_id):
                self._part: Spare | Lifecycle = Spare(host, store, self._pool)
            store.save()
            return runs
        safeguards, outage = Safeguards(self._spec, store), host.volumes.look()
        safeguards.recover_state()
        # A host that has been away may find that the folders are now its successor's.
        is_put_off = bool(outage or self._pool)
        if not is_put_off:
            safeguards.recover_folders()
        is_new_start = start_token != store.state.start_token
        self._is_forced = is_new_start and Start.of(start_token).force
        runs = store.start(start_token, boot_id)
        store.state.is_queued |= is_new_start and host.queue_entry is not None
        turn = Turn(host, store)
        if runs:
            turn.show_at_start()
        if outage:
            store.show_outage(outage)
        if is_put_off:
            safeguards.put_off_recovery()
        store.save()
        self._part = Lifecycle(host, store, self._backend, safeguards if is_put_off else None, turn)
        return runs

    def run(self) -> tuple[End, Failure]:
        """In a thread of its own, since it may block on the job's folders."""
        if self._pool:
            self._pool.open()
        part = self._part
        return part.run() if isinstance(part, Spare) else part.run(self._is_forced)

    def serve(self) -> tuple[End, Failure] | None:
        """Call it a few times a second. Returns how the job has ended, if it had to be ended from here."""
        host, pool, part = self._host, self._pool, self._part
        if host.has_ranks and host.pool.lapse():
            host.kill_job()
        if pool:
            host.volumes.poll()
            pool.report("volume", outage.reason if (outage := host.volumes.failure) else "")
        if pool and self._spec.is_spare:
            facts = [each.run for each in pool.last_words().values()]
            self._store.learn_identity(facts)
            self._store.note_nodes(facts, [name for name in self._spec.hosts if name not in pool.missing()])
        if (why := self._why_start_anew()) and not host.stop.made and self._store.state.phase in ACTIVE:
            self._store.close("waiting", why)
            host.kill_job()
            self._news.finish()
            raise MovedError(why.reason)
        self._news.serve()
        return part.guard.serve() if isinstance(part, Lifecycle) else None

    def leave(self, phase: End) -> None:
        if self._pool:
            self._pool.leave(phase)
        self._news.finish()

    def _why_start_anew(self) -> Failure | None:
        host, pool = self._host, self._pool
        if pool and pool.has_moved:
            now = pool.assignment
            made = [each for each in now.replacements if each not in self._spec.replacements]
            reason = "; ".join(map(in_words, made[-4:])) or "the job's ranks have been given out anew"
            return Failure("peer" if self._spec.host in now.hosts else SPARE, reason)
        if pool and isinstance(self._part, Lifecycle) and self._part.is_writing and pool.is_past_last_write():
            return Failure("peer", "a copy must not go on while a spare may take this node's rank")
        if self._spec.template and host.clock.monotonic() >= self._next_look:
            self._next_look = host.clock.monotonic() + _ADDRESS_SECONDS
            is_idle = self._store.state.phase == "waiting" and not (host.has_ranks or self._spec.is_spare)
            if self._placement.has_new_addresses() and is_idle:
                return Failure("peer", "one of its nodes has a new address")
        return None
