"""How a member lets time pass: it feeds the watchdog, shows what it waits for, and heeds a stop."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hostprep.node.supervisor.failure import ASKED_TO_STOP, NO_FAILURE, Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rendezvous import Rendezvous, Role
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.webhook import Webhook
from hostprep.protocol.job_state import End
from hostprep.protocol.queue import QUEUED
from hostprep.wording import duration_text, some_of

_TICK_SECONDS = 0.1
# Nodes never start or end at the very same moment.
_PEERS_ARE_LATE_SECONDS = 10
_PEERS_ARE_NEWS_SECONDS = 120


@dataclass
class EndError(Exception):
    """The job does not go on."""

    phase: End
    why: Failure
    is_own: bool = True  # news that no other member tells


class Waits:
    """Every wait but `tick` raises EndError at a stop, and when another member has ended the job."""

    def __init__(
        self,
        host: MemberHost,
        store: StateStore,
        rendezvous: Rendezvous,
        role: Role,
        webhook: Webhook,
        side_work: Callable[[], None],
    ) -> None:
        self._host, self._spec, self._stop, self._clock = host, host.spec, host.stop, host.clock
        self._store, self._state = store, store.state
        self._rendezvous, self._role = rendezvous, role
        self._webhook, self._side_work = webhook, side_work
        self._phase_after_stop: End | None = None
        self._told_of: str | None = None  # the cause of the wait that the webhook knows of

    def say(self, text: str) -> None:
        """A follower leaves the log to its controller."""
        if self._role != "follower":
            say(text)

    def tick(self) -> None:
        self._clock.sleep(_TICK_SECONDS)
        self._host.watchdog.alive()
        if not (self._host.volumes.outage or self._host.pool.lapse()):
            self._side_work()
        if self._stop.made:
            self._acknowledge_stop()
        if self._state.phase == "running":
            self._told_of = None
        elif self._state.cause not in ("peer", QUEUED):
            self._tell_webhook()

    def idle(self) -> None:
        """A moment between attempts."""
        self.tick()
        self._store.refresh()
        self.heed_ends()

    def pause(self, seconds: float) -> None:
        until = self._clock.monotonic() + seconds
        while self._clock.monotonic() < until:
            self.idle()

    def for_peers(self, awaited: Callable[[], str | Failure | None]) -> Failure | None:
        """`awaited` says what for, or "" while that is nothing to tell of."""
        before, began = self._store.noted(), self._clock.monotonic()
        while isinstance(told := awaited(), str):
            self.idle()
            if not told:
                began = self._clock.monotonic()
                if self._state.phase == "waiting":
                    self._store.enter("running", NO_FAILURE)
            elif (waited := self._clock.monotonic() - began) > _PEERS_ARE_LATE_SECONDS:
                is_news = waited > _PEERS_ARE_NEWS_SECONDS and self._spec.rank < 2
                self.show(Failure("peer", told, self._way_on()), is_news)
        self._store.note(before)
        return told

    def _way_on(self) -> str:
        spec, pool = self._spec, self._host.pool
        missing = pool.missing() if spec.spares else self._rendezvous.missing()
        if self._role != "peer" or not missing:
            return ""
        by_hand = f"`hostprep job replace {spec.name} {','.join(missing)}`"
        ready, grace = pool.ready_spares(), spec.deadlines.get("replace")
        if pool.stopped():
            return f"No spare undoes a stop. Run `hostprep job start JOBFILE`, or {by_hand}."
        if spec.spares and spec.hosts[0] in missing and self._store.run_facts()["needs_first"]:
            return f"No spare takes over, since only {spec.hosts[0]} may have the checkpoint. Bring it back."
        if grace and len(ready) >= len(missing):
            takes = f"{some_of(ready[: len(missing)])} will take over after {duration_text(grace)}"
            return f"The spare {takes} (deadlines.replace). {by_hand} does that now."
        lack = "No spare is ready for it. " if spec.spares and grace else ""
        return f"{lack}If {some_of(missing)} will not be back, {by_hand} goes on with another host."

    def show(self, why: Failure, is_news: bool = True) -> None:
        state = self._state
        if (state.phase, state.reason, state.remedy) != ("waiting", why.reason, why.remedy):
            if (state.phase, state.reason) != ("waiting", why.reason):
                self.say(why.reason if why.cause == "peer" else f"waiting: {why.reason}. {why.remedy}")
            self._store.enter("waiting", why)
        if is_news:
            self._tell_webhook()

    def show_running(self) -> None:
        self._told_of = None
        self._store.enter("running", NO_FAILURE)

    def heed_ends(self) -> None:
        if self._stop.made:
            raise self.stopped()
        if ending := self._rendezvous.ending():
            raise EndError(*ending, is_own=self._role == "controller")

    def stopped(self, of_the_steps: str = "") -> EndError:
        phase = self._acknowledge_stop()
        why = Failure.of("shutdown") if phase == "interrupted" else ASKED_TO_STOP
        return EndError(phase, replace(why, reason=why.reason + of_the_steps))

    def _acknowledge_stop(self) -> End:
        """Decided when the request comes: a shutdown during the save does not undo a user's stop."""
        if self._phase_after_stop is None:
            self._phase_after_stop = "interrupted" if self._host.is_shutting_down() else "stopped"
            purpose = "to save" if self._state.resume == "hostprep" else "to end"
            self.say(f"stopping; the job has {self._spec.stop_timeout} s {purpose}")
        return self._phase_after_stop

    def _tell_webhook(self) -> None:
        if self._state.phase == "waiting" and self._told_of != self._state.cause:
            self._told_of = self._state.cause
            self._webhook.send(self._state)
