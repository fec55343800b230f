"""A job on one node, from one start to its finish, stop or failure."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil

from hostprep.errors import HostprepError
from hostprep.node.jobs import preflight, requirements
from hostprep.node.jobs.causes import SYMPTOMS
from hostprep.node.jobs.preflight import HealthChecks, Obstacle
from hostprep.node.supervisor import container, devices, kernel_watch, policy, processes, systemd, workspace
from hostprep.node.supervisor.attempt import Attempt
from hostprep.node.supervisor.failure import Ending, Failure
from hostprep.node.supervisor.group import Group
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.signals import StopRequest, stop_signals
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.webhook import Webhook
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec, Start
from hostprep.protocol.job_state import ASKED_TO_STOP, Phase
from hostprep.protocol.resource_locks import ResourceLocks, TakenError, folder_key

_TICK_SECONDS = 0.1
_LOOK_AGAIN_SECONDS = (2, 30)  # at first, and at the most
# Nodes never start or end at the very same moment.
_PEERS_ARE_LATE_SECONDS = 10
_PEERS_ARE_NEWS_SECONDS = 120
_BUILD = (
    "import sys, deepspeed.accelerator as device\n"
    "for name in sys.argv[1:]: device.get_accelerator().create_op_builder(name).load(verbose=False)"
)


def supervise(spec: JobSpec, start_token: str, health: HealthChecks) -> int:
    """Run the job until it finishes or is stopped (0), or fails for good (EXIT_GAVE_UP).

    Call it from the main thread. A token that differs from the stored one is a start by the user.
    """
    kernel_watch.keep_capabilities_from_children()
    watchdog = systemd.Watchdog()
    with only_supervisor(spec), stop_signals() as stop, watchdog.feeding():
        record = StateStore(spec)
        Safeguards(spec, record).recover()
        is_forced = start_token != record.state.start_token and Start.of(start_token).force
        runs = record.start(start_token, systemd.boot_id())
        record.save()
        systemd.notify("READY=1")
        if not runs:
            say(f"not starting {spec.name}: its state is {record.state.phase}")
            return 0
        with systemd.keeping_awake(spec.name), contextlib.closing(ResourceLocks(spec.name)) as claims:
            return _Lifecycle(spec, record, stop, watchdog, health, claims).run(is_forced)


@contextlib.contextmanager
def only_supervisor(spec: JobSpec) -> Iterator[None]:
    with open(Path(spec.state_dir, "supervisor.lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostprepError(f"job {spec.name} is already running here", "Stop it first.") from None
        yield


class _EndError(Exception):
    """The job does not go on."""

    def __init__(self, phase: Phase, why: Failure, is_own: bool = True) -> None:
        self.phase = phase
        self.why = why
        self.is_own = is_own  # news that no other node tells


class _Lifecycle:
    def __init__(
        self,
        spec: JobSpec,
        record: StateStore,
        stop: StopRequest,
        watchdog: systemd.Watchdog,
        health: HealthChecks,
        claims: ResourceLocks,
    ) -> None:
        self._spec = spec
        self._record = record
        self._state = record.state
        self._stop = stop
        self._watchdog = watchdog
        self._health = health
        self._claims = claims
        self._safeguards = Safeguards(spec, record)
        self._group = Group(spec)
        self._webhook = Webhook(spec)
        self._machine = Machine()
        self._gpus: list[devices.Gpu] = []
        self._survivors: list[psutil.Process] = []
        self._phase_after_stop: Phase | None = None
        self._told_of: str | None = None  # the cause of the wait that the webhook knows of

    def run(self, is_forced: bool) -> int:
        try:
            self._run_attempts(is_forced)
        except _EndError as error:
            end = error
        except (HostprepError, OSError) as error:
            end = _EndError("failed", Failure.of_refusal(error))
        if end.phase != "finished":
            self._group.leave(end.phase, end.why.cause, end.why.reason)
        self._record.note(end.why)
        if end.phase in ("finished", "failed") and end.is_own:
            self._webhook.send(replace(self._state, phase=end.phase))
        self._webhook.finish()
        # Last, since a job that shows as ended is taken to be ready for its next start.
        self._record.enter(end.phase)
        if end.phase == "finished":
            self._group.leave(end.phase, "", "")
        say(f"{self._spec.name} {end.why.as_ending(end.phase)}")
        return EXIT_GAVE_UP if end.phase == "failed" else 0

    def _run_attempts(self, is_forced: bool) -> NoReturn:
        state = self._state
        self._group.post(cause=state.cause, reason=state.reason)
        self._group.open()
        self._kill_orphans()
        if self._record.out_of_retries():
            raise _EndError(
                "failed", policy.exhausted(Failure(state.cause, state.reason), state.failures_in_a_row)
            )
        if is_forced:
            say("not waiting for the health checks, as asked")
        else:
            self._wait_until_fit()
        self._prepare()
        say(f"starting {self._spec.name}" + (f" again: {state.reason}" if state.reason else ""))
        while True:
            self._meet_peers()
            failure = self._attempt()
            self._group.end_attempt(failure)
            self._recover_from(failure)
            self._require_safe_launch()

    def _kill_orphans(self) -> None:
        if left := processes.orphans(self._spec.state_dir):
            say(f"killing {len(left)} process(es) that an earlier supervisor left behind")
            self._survivors = processes.kill_all(lambda: processes.orphans(self._spec.state_dir))
        container.remove(self._spec)

    def _require_safe_launch(self) -> None:
        if obstacle := self._safeguards.obstacle():
            raise _EndError("failed", obstacle)

    def _prepare(self) -> None:
        spec = self._spec
        self._gpus = devices.find(self._machine, spec.gpus, dict(os.environ) | spec.env)
        claims = {folder_key(f"output of node {spec.rank}", spec.output_dir): spec.output_dir}
        claims |= {f"gpu/{gpu.label}": f"GPU {gpu.label}" for gpu in self._gpus}
        for key, what in claims.items():
            try:
                self._claims.take(key)
            except TakenError as taken:
                remedy = "Stop it, or give this job another output_dir or other CUDA_VISIBLE_DEVICES."
                raise _EndError("failed", Failure("taken", f"{taken.holder} has {what}", remedy)) from None
        self._require_safe_launch()  # before an empty output folder is made in their place
        if not Start.of(self._state.start_token).force:
            requirements.require(self._machine, spec.requires, spec.gpus, spec.output_dir)
        workspace.prepare(spec)
        self._safeguards.prepare()
        self._set_up()
        self._build_operators()

    def _set_up(self) -> None:
        """Apart from the launch, so that no rank waits under a timeout while another node downloads."""
        if self._spec.setup:
            self._group.post(reason="it is running the job's setup")
            ending = self._launch(workspace.for_setup(self._spec))
            self._heed_ends()
            if failure := ending.setup_failure():
                raise _EndError("failed", failure)

    def _build_operators(self) -> None:
        """Beforehand and once, so that no rank compiles while the others wait under a timeout."""
        spec, mark = self._spec, Path(self._spec.state_dir, "operators")
        wanted = " ".join([spec.image or "", spec.python, *spec.builders])
        if not spec.builders or (mark.exists() and mark.read_text() == wanted):
            return
        say(f"building DeepSpeed's operators ({', '.join(spec.builders)}), which takes minutes")
        self._group.post(reason="it is building DeepSpeed's operators")
        python = [*spec.setup, "python"] if spec.setup else [spec.python]
        build = replace(spec, command=[*python, "-c", _BUILD, *spec.builders], deadlines={}, pin=False)
        if self._launch(build).status == 0:
            mark.write_text(wanted)
        elif not self._stop.made:
            say("WARNING: they could not be built; DeepSpeed will try again if it needs them")
        self._heed_ends()

    def _launch(self, spec: JobSpec, safeguards: Safeguards | None = None) -> Ending:
        attempt = Attempt(spec, self._gpus, self._record, self._group, self._stop, self._tick, safeguards)
        ending = attempt.run()
        self._survivors = attempt.survivors
        if self._survivors:
            say(f"WARNING: {self._unkillable().summary}")
        return ending

    def _meet_peers(self) -> None:
        checkpoint = Path(self._state.checkpoint or "no checkpoint").name
        self._group.post(checkpoint=checkpoint)
        self._wait_for_peers(self._group.awaited_for_launch)
        if others := self._group.checkpoints():
            told = ", ".join(f"{host} has {found}" for host, found in others.items())
            say(f"all {len(others) + 1} nodes are ready; this one has {checkpoint}, {told}")
        self._told_of = None
        self._record.note(Failure("", ""))
        self._record.enter("running")

    def _attempt(self) -> Failure:
        """Returns only if the job may have to be launched again."""
        ending = self._launch(self._spec, self._safeguards)
        if self._stop.made and ending.stage != "refused" and (ending.status or ending.stage != "trained"):
            has_trained = ending.report and ending.report.step
            raise self._stopped(self._record.what_a_stop_kept() if has_trained else "")
        if failure := ending.failure():
            return failure
        if failure := self._wait_for_peers(self._group.awaited_for_finish):
            return failure
        self._state.failures_in_a_row = self._state.repairs_in_a_row = 0
        raise _EndError("finished", Failure("", ""), is_own=self._spec.rank == 0)

    def _recover_from(self, failure: Failure) -> None:
        self._record.note(failure)
        culprit = None
        if failure.cause in SYMPTOMS:
            self._wait_for_peers(self._group.awaited_for_news)
            culprit = self._group.culprit()
        if culprit:
            decision = policy.Decision("retry", culprit)
        else:
            decision = policy.decide(self._spec, self._state, failure)
        if decision.action == "stop":
            raise _EndError("failed", decision.failure)
        self._record.note(decision.failure)
        self._record.count_restart()
        say(decision.announcement)
        self._record.enter("waiting" if decision.action == "repair" else "running")
        # A fault that a check can see is waited out for just as long as it lasts.
        if decision.action == "repair" and self._wait_until_fit():
            return
        until = time.monotonic() + decision.pause
        while time.monotonic() < until:
            self._idle()
        self._wait_until_fit()

    def _wait_until_fit(self) -> bool:
        """Whether it had to wait."""
        before = Failure(self._state.cause, self._state.reason, self._state.remedy, self._state.last_output)
        pause, longest = _LOOK_AGAIN_SECONDS
        has_waited = False
        while found := self._obstacles(before.cause):
            has_waited = True
            reason = "; ".join(f"{each.summary} ({each.check})" for each in found)
            self._show_waiting(Failure(found[0].cause, reason, found[0].remedy, before.last_output))
            self._group.post(reason=reason)
            until, pause = time.monotonic() + pause, min(pause + 1, longest)
            while time.monotonic() < until:
                self._idle()
        if has_waited:
            say("the node is fit to train again")
            self._record.note(before)
            self._record.enter("running")
        return has_waited

    def _obstacles(self, last_cause: str) -> list[Obstacle]:
        self._machine = Machine()  # readings are kept for as long as it is the same one
        found = preflight.obstacles(self._spec, self._machine, self._health, last_cause)
        if problem := self._group.open():
            found.append(Obstacle("job.port", problem, "Give the job another `port`.", "port-in-use"))
        self._survivors = processes.running(self._survivors)
        return found + [self._unkillable()] * bool(self._survivors)

    def _unkillable(self) -> Obstacle:
        pids = ", ".join(str(process.pid) for process in self._survivors)
        remedy = "It is probably stuck in a driver or on a mount: see dmesg, or reboot."
        return Obstacle("job.processes", f"process {pids} of the job cannot be killed", remedy, "unkillable")

    def _wait_for_peers(self, awaited: Callable[[], str | Failure | None]) -> Failure | None:
        """`awaited` says what for, or "" while that is nothing to tell of."""
        before, began = replace(self._state), time.monotonic()
        while isinstance(told := awaited(), str):
            self._idle()
            if not told:
                began = time.monotonic()
                self._state.phase, self._state.cause, self._state.reason = "running", "", ""
            elif time.monotonic() - began > _PEERS_ARE_LATE_SECONDS:
                is_news = time.monotonic() - began > _PEERS_ARE_NEWS_SECONDS and self._spec.rank < 2
                self._show_waiting(Failure("peer", told), is_news)
        self._record.note(Failure(before.cause, before.reason, before.remedy, before.last_output))
        return told

    def _show_waiting(self, why: Failure, is_news: bool = True) -> None:
        if (self._state.phase, self._state.reason) != ("waiting", why.reason):
            say(why.reason if why.cause == "peer" else f"waiting: {why.reason}. {why.remedy}")
            self._record.note(why)
            self._record.enter("waiting")
        if is_news:
            self._tell_of_waiting()

    def _tell_of_waiting(self) -> None:
        if self._state.phase == "waiting" and self._told_of != self._state.cause:
            self._told_of = self._state.cause
            self._webhook.send(self._state)

    def _idle(self) -> None:
        """A moment between attempts."""
        self._tick()
        self._record.refresh()
        self._heed_ends()

    def _heed_ends(self) -> None:
        if self._stop.made:
            raise self._stopped()
        if failure := self._group.failed_peer():
            raise _EndError("failed", failure, is_own=False)

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._watchdog.alive()
        if self._stop.made:
            self._acknowledge_stop()
        if self._state.phase == "running":
            self._told_of = None
        elif self._state.cause != "peer":
            self._tell_of_waiting()

    def _acknowledge_stop(self) -> Phase:
        """Decided when the request comes: a shutdown during the save does not undo a user's stop."""
        if self._phase_after_stop is None:
            self._phase_after_stop = "interrupted" if systemd.is_shutting_down() else "stopped"
            say(f"stopping; the job has {self._spec.stop_timeout} s to save")
        return self._phase_after_stop

    def _stopped(self, of_the_steps: str = "") -> _EndError:
        phase = self._acknowledge_stop()
        why = Failure.of("shutdown") if phase == "interrupted" else Failure("", ASKED_TO_STOP)
        return _EndError(phase, replace(why, reason=why.reason + of_the_steps))
