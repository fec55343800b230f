"""Answers for the job while a volume is away, when the lifecycle's thread may be blocked on it."""

from dataclasses import replace

from hostprep.node.supervisor.failure import ASKED_TO_STOP, Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rendezvous import Rendezvous
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.webhook import Webhook
from hostprep.protocol.job_state import End

# A volume may be mounted a while after the boot.
_NEWS_SECONDS = 60
# For a server that is only restarting. Ranks cannot save without it, so a longer wait gains nothing.
_STOP_SECONDS = 20


class OutageGuard:
    """It touches none of the job's folders."""

    def __init__(self, host: MemberHost, store: StateStore, rendezvous: Rendezvous) -> None:
        self._host, self._store, self._rendezvous = host, store, rendezvous
        self._webhook = Webhook(host.spec)
        self._shown: Failure | None = None
        self._began = 0.0
        self._has_told = False
        self._stop: tuple[float, End] | None = None

    def serve(self) -> tuple[End, Failure] | None:
        """Call it a few times a second. Returns how the job has ended, if it had to be ended from here."""
        host, now = self._host, self._host.clock.monotonic()
        host.volumes.poll()
        own = host.volumes.failure
        self._show(own or self._rendezvous.outage_elsewhere(), now)
        if own is None:
            return None
        host.watchdog.alive()
        if not self._has_told and now - self._began > _NEWS_SECONDS:
            self._has_told = True
            self._webhook.send(self._store.as_shown())
        if not host.stop.made:
            return None
        self._stop = self._stop or (now, "interrupted" if host.is_shutting_down() else "stopped")
        asked, phase = self._stop
        patience = host.spec.stop_timeout
        if host.volumes.keeps_from_saving():
            patience = min(patience, _STOP_SECONDS)
        return self._end(phase, own) if host.stop.at_once or now - asked > patience else None

    def _show(self, why: Failure | None, now: float) -> None:
        if why:
            self._host.volumes.last_missed = now, why
        if why != self._store.outage:
            self._store.show_outage(why)
        if why == self._shown:
            return
        if self._shown is None:
            self._began, self._has_told = now, False
        if why is None:
            say("no longer waiting for a volume")
        else:
            say(why.reason if why.cause == "peer" else f"waiting: {why.reason}. {why.remedy}")
        self._shown = why

    def _end(self, phase: End, outage: Failure) -> tuple[End, Failure]:
        why = Failure.of("shutdown") if phase == "interrupted" else ASKED_TO_STOP
        why = replace(why, reason=f"{why.reason}, and {outage.reason}{self._store.what_a_stop_kept()}")
        self._store.close(phase, why)
        self._host.kill_job()
        self._rendezvous.leave(phase, why)
        return phase, why
