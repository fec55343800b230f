"""A spare's part: it keeps passing the checks before a launch, until it gets a rank or the job ends."""

import os
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.jobs import requirements
from hostprep.node.supervisor import devices
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.failure import ASKED_TO_STOP, NO_FAILURE, Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.spares.pool import Pool
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.turn import Turn
from hostprep.protocol.assignment import SPARE, STARTING
from hostprep.protocol.channel import Channel
from hostprep.protocol.job_spec import Start
from hostprep.protocol.job_state import End

_TICK_SECONDS = 0.25
_CHECK_SECONDS = 60


class Spare:
    """It holds no GPU, and leaves the run's files alone."""

    def __init__(self, host: MemberHost, store: StateStore, pool: Pool) -> None:
        self._host, self._spec, self._store, self._pool = host, host.spec, store, pool
        self._turn, self._checking = Turn(host, store), Background()
        self._is_prepared = False
        self._remedy = ""
        pool.report("checks", STARTING)
        Channel(Path(host.spec.state_dir)).forget_own_saves()
        store.keep_only_identity()
        store.enter("waiting", Failure(SPARE, STARTING))

    def run(self) -> tuple[End, Failure]:
        host, next_check = self._host, 0.0
        say(f"this host is a spare of {self._spec.name}")
        while not (end := self._end()):
            host.watchdog.alive()
            if host.clock.monotonic() >= next_check and not host.volumes.look():
                next_check = host.clock.monotonic() + min(_CHECK_SECONDS, self._pool.grace / 4)
                host.in_background(self._checking, self._check)
            self._show()
            host.clock.sleep(_TICK_SECONDS)
        self._store.enter(*end)
        return end

    def _end(self) -> tuple[End, Failure] | None:
        if self._host.stop.made:
            is_shutdown = self._host.is_shutting_down()
            return ("interrupted", Failure.of("shutdown")) if is_shutdown else ("stopped", ASKED_TO_STOP)
        for name, state in self._pool.last_words().items():
            if state.stage == "finished":
                return "finished", NO_FAILURE
            if state.stage == "failed" and state.assignment.order == self._pool.assignment.order:
                return "stopped", Failure("", f"the job has failed on {name}")
        return None

    def _check(self) -> None:
        try:
            problem, self._remedy = self._problem()
        except (HostprepError, OSError) as error:
            failure = Failure.of_refusal(error)
            problem, self._remedy = failure.reason, failure.remedy
        self._pool.report("checks", problem)

    def _problem(self) -> tuple[str, str]:
        host, spec = self._host, self._spec
        if found := host.obstacles(""):
            return "; ".join(f"{each.summary} ({each.check})" for each in found), found[0].remedy
        gpus = devices.find(host.machine, spec.gpus, dict(os.environ) | spec.env)
        if taken := self._turn.obstacle([gpu.label for gpu in gpus]):
            return taken, ""
        if not Start.of(self._store.state.start_token).force:
            requirements.require(host.machine, spec.requires, spec.gpus, spec.output_dir)
        if not self._is_prepared:
            host.prepare()
            self._is_prepared = True
        return "", ""

    def _show(self) -> None:
        problem = next(
            (it["problem"] for it in self._pool.spare_states() if it["host"] == self._spec.host), ""
        )
        outage = self._host.volumes.failure
        why = Failure(SPARE, problem, problem and (outage.remedy if outage else self._remedy))
        if why != self._store.noted() and not self._pool.has_moved:
            say(f"this spare is not ready: {problem}" if problem else "this spare is ready")
            self._store.enter("waiting", why)
