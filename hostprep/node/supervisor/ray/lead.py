"""The first worker's part: it keeps the job's state, readies the shared folders, and judges each launch."""

import time
from dataclasses import replace

from hostprep.node.jobs.causes import SYMPTOMS
from hostprep.node.supervisor import policy, processes, workspace
from hostprep.node.supervisor.attempt import Attempt
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.ray.peers import Peers
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.webhook import Webhook
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import ASKED_TO_STOP, Phase

_BOOT = "ray"


class RestartError(Exception):
    """Asks Ray Train for a new group of workers."""


class Lead:
    def __init__(self, spec: JobSpec, peers: Peers) -> None:
        self.record = StateStore(spec)
        self._spec = spec
        self._peers = peers

    def begin(self, token: str) -> bool:
        """Whether there is to be a launch."""
        record = self.record
        Safeguards(self._spec, record).recover()
        was_cut_off = (record.state.start_token, record.state.phase) == (token, "running")
        if was_cut_off and not self._may_retry(Failure.of("killed", "Ray lost a worker")):
            return False
        record.start(token, _BOOT)
        record.save()
        self._peers.call("begin_launch")
        self._peers.listen()
        self.safeguards = Safeguards(self._spec, record)
        obstacle = self.safeguards.obstacle() or self._prepare()
        if self._peers.news.must_stop:
            self.end("stopped", Failure("", ASKED_TO_STOP))
        elif obstacle:
            self.end("failed", obstacle)
        else:
            record.note(Failure("", ""))
            return True
        return False

    def judge(self, workers: int) -> None:
        while len(self._peers.news.endings) < workers:
            self._peers.tick()
        news, state = self._peers.news, self.record.state
        failures = [(rank, failure) for rank, failure in news.endings.items() if failure]
        if not failures:
            state.failures_in_a_row = state.repairs_in_a_row = 0
            self.end("finished", Failure("", ""))
        elif news.must_stop:
            self.end("stopped", Failure("", ASKED_TO_STOP + self.record.what_a_stop_kept()))
        elif self._may_retry(_root_cause(failures)):
            self._peers.call("end_launch")
            raise RestartError(state.reason)

    def end(self, phase: Phase, why: Failure) -> None:
        self._peers.call("give_verdict", phase, why)
        self.record.note(why)
        self.record.enter(phase)
        if phase != "stopped":
            webhook = Webhook(self._spec)
            webhook.send(self.record.state)
            webhook.finish()

    def _prepare(self) -> Failure | None:
        workspace.prepare(self._spec)
        self.safeguards.prepare()
        if not self._spec.setup:
            return None
        peers, setup = self._peers, workspace.for_setup(self._spec)
        setup = replace(setup, command=processes.mortal(setup.command))
        return Attempt(setup, [], self.record, peers, peers.stop, peers.tick).run().setup_failure()

    def _may_retry(self, failure: Failure) -> bool:
        decision = policy.decide(self._spec, self.record.state, failure)
        if decision.action == "stop":
            self.end("failed", decision.failure)
            return False
        self.record.note(decision.failure)
        self.record.count_restart()
        self.record.enter("waiting")
        say(decision.announcement)
        until = time.monotonic() + decision.pause
        while time.monotonic() < until and not self._peers.news.must_stop:
            self._peers.tick()
        return True


def _root_cause(failures: list[tuple[int, Failure]]) -> Failure:
    """The first that is more than the loss of another rank. `peer` alone would be retried for ever."""
    rank, failure = min(failures, key=lambda each: (each[1].cause in SYMPTOMS, each[1].cause == "peer"))
    cause = "killed" if failure.cause == "peer" else failure.cause
    return replace(
        failure, cause=cause, reason=f"on rank {rank}, {failure.reason}" if rank else failure.reason
    )
