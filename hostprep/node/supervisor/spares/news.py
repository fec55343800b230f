"""What the log and the webhook say of replacements and of spares."""

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.spares.pool import LEFT_OUT, Pool
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.webhook import Webhook
from hostprep.protocol.assignment import SPARE, in_words, spares_left
from hostprep.protocol.job_spec import JobSpec
from hostprep.wording import some_of

# Longer than most reboots.
_NEWS_SECONDS = 300


class News:
    def __init__(self, spec: JobSpec, store: StateStore, pool: Pool | None, clock: Clock) -> None:
        self._spec, self._store, self._pool, self._clock = spec, store, pool, clock
        self._webhook = Webhook(spec)
        self._began = clock.monotonic()
        self._since: dict[str, float] = {}  # of each host that is missing or not ready
        self._told: set[str] = set()

    def serve(self) -> None:
        pool, state = self._pool, self._store.state
        if pool is None:
            return self._tell_of_own_arrival()
        spares, stopped = pool.spare_states(), pool.stopped()
        if (spares, stopped) != (state.spares, state.stopped_nodes):
            state.spares, state.stopped_nodes = spares, stopped
            self._store.save()
        if self._spec.is_spare:
            return self._tell_of_lost_members(pool)
        has_heard_all = self._clock.monotonic() - self._began > 2 * pool.fresh_seconds
        if (has_heard_all or not any(each["problem"] for each in spares)) and not pool.awaited():
            self._tell_of_own_arrival()
        bad = {it["host"]: it["problem"] for it in spares if it["problem"] not in ("", LEFT_OUT)}
        # A node that is alone may have been replaced, in a job that has ended since.
        for host in self._overdue(
            {} if state.is_queued or pool.missing() else bad, min(pool.grace, _NEWS_SECONDS)
        ):
            say(f"WARNING: the spare {host} is not ready: {bad[host]}")
            if self._spec.rank == 0:
                text = f"the spare {host} is not ready: {bad[host]}. It has {spares_left(spares)}"
                self._webhook.send_news(state, SPARE, text)
        return None

    def finish(self) -> None:
        if self._store.state.has_finished and not self._spec.is_spare:
            self._tell_of_own_arrival()
        self._webhook.finish()

    def _tell_of_own_arrival(self) -> None:
        spec, state = self._spec, self._store.state
        last = next((each for each in reversed(spec.replacements) if each["new"] == spec.own_name), None)
        if last and last["time"] != state.told_replacement:
            state.told_replacement = last["time"]
            self._store.save()
            say(text := f"{in_words(last)}. The job has {spares_left(state.spares)}")
            self._webhook.send_news(state, "replaced", text, replacement=last)

    def _tell_of_lost_members(self, pool: Pool) -> None:
        """With all of them gone, nobody else can."""
        members = self._spec.hosts
        is_lost = pool.missing() == members and not pool.stopped()
        if self._overdue(dict.fromkeys(members[:1] if is_lost else [], ""), min(pool.grace, _NEWS_SECONDS)):
            command = f"hostprep job replace {self._spec.name} {','.join(members)}"
            text = f"there is no answer from {some_of(members)}. If that lasts, run `{command}`"
            say(f"WARNING: {text}")
            if self._spec.host == self._spec.spares[0]:
                self._webhook.send_news(self._store.state, "peer", text)

    def _overdue(self, hosts: dict[str, str], seconds: float) -> list[str]:
        """Those that have been among `hosts` for so long, each once."""
        now = self._clock.monotonic()
        self._since = {host: self._since.get(host, now) for host in hosts}
        due = [
            host for host, since in self._since.items() if now - since >= seconds and host not in self._told
        ]
        self._told = {*due, *(self._told & hosts.keys())}
        return due
