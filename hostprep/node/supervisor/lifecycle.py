"""One member of a job, from one start to its finish, stop or failure: under the unit, `job run` or Ray."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from hostprep.errors import HostprepError, RefusalError
from hostprep.node.jobs import requirements
from hostprep.node.jobs.causes.names import SYMPTOMS
from hostprep.node.supervisor import devices, policy
from hostprep.node.supervisor.attempt import Attempt
from hostprep.node.supervisor.copying.copier import Copier
from hostprep.node.supervisor.ending import Ending
from hostprep.node.supervisor.failure import ASKED_TO_STOP, NO_FAILURE, Failure
from hostprep.node.supervisor.fallbacks import without_additions
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.operators import Operators
from hostprep.node.supervisor.outage_guard import OutageGuard
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.preflight_wait import PreflightWait
from hostprep.node.supervisor.rendezvous import Backend, Rendezvous
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.side_work import SideWork
from hostprep.node.supervisor.spares.member_wait import MemberWait
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.turn import Turn
from hostprep.node.supervisor.waits import EndError, Waits
from hostprep.node.supervisor.webhook import Webhook
from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.job_state import End
from hostprep.protocol.resource_locks import TakenError, folder_key


@dataclass
class _OutageError(Exception):
    """A volume is away, and may come back empty, so the job gets ready anew."""

    why: Failure


@dataclass
class _LapseError(Exception):
    """A spare may be about to take this member's rank, so the job gets ready anew once that is settled."""

    why: Failure


class Lifecycle:
    def __init__(
        self,
        host: MemberHost,
        store: StateStore,
        backend: Backend,
        unrecovered: Safeguards | None = None,
        turn: Turn | None = None,
    ) -> None:
        """`unrecovered` could not yet look at the job's folders: a volume was away, or the job has spares."""
        self._host, self._spec, self._stop = host, host.spec, host.stop
        self._store, self._state = store, store.state
        self._rendezvous, self._role = Rendezvous(backend, host.spec.deadlines, host.clock), backend.role
        # A follower leaves the files and the webhook to its controller.
        follows = self._role == "follower"
        self._safeguards = None if follows else unrecovered or Safeguards(host.spec, store)
        self._is_unrecovered = unrecovered is not None
        self._was_away = self._is_unrecovered and store.outage is not None
        self._rendezvous.outage = lambda: host.volumes.failure
        self.guard = OutageGuard(host, store, self._rendezvous)
        self._webhook = Webhook(replace(host.spec, webhook=None) if follows else host.spec)
        self._waits = Waits(host, store, self._rendezvous, self._role, self._webhook, self._serve_side_work)
        self._turn = turn or Turn(host, store)
        self._in_pool = MemberWait(host, store, self._waits, self._turn)
        self._preflight = PreflightWait(host, store, self._rendezvous, self._waits)
        self._copier = Copier(host, store, backend, self._rendezvous, self._waits)
        self._side_work = SideWork(host.spec, store, host.stop, self._copier, backend)
        self._has_launched = self._has_locks = False
        self._outage: Failure | None = None  # that answers for the end of the last launch

    def run(self, is_forced: bool = False, unpaid: Failure | None = None) -> tuple[End, Failure]:
        """`unpaid` ended the last attempt along with its supervisor, and has spent no retry yet."""
        end = self._run_to_end(is_forced, unpaid)
        self._host.launcher.dismiss_standby()
        if end.phase != "finished":
            self._rendezvous.leave(end.phase, end.why)
        if self._has_launched and not self._host.volumes.look():
            self._side_work.settle(self._waits.tick, end.phase == "finished", is_last=True)
        self._store.note(end.why)
        if end.phase in ("finished", "failed") and end.is_own:
            self._webhook.send(replace(self._state, phase=end.phase))
        self._webhook.finish()
        # Last, since a job that shows as ended is taken to be ready for its next start.
        self._store.enter(end.phase)
        if end.phase == "finished":
            self._rendezvous.leave(end.phase, end.why)
        return end.phase, end.why

    @property
    def is_writing(self) -> bool:
        """Whether a thread of its own seals or copies."""
        return self._side_work.is_writing

    def _run_to_end(self, is_forced: bool, unpaid: Failure | None) -> EndError:
        while True:
            try:
                self._run_attempts(is_forced and not self._has_launched, unpaid)
            except EndError as error:
                return error
            except _LapseError as error:
                self._rendezvous.end_attempt(error.why)
                unpaid = None
                continue
            except _OutageError as error:
                self._rendezvous.end_attempt(error.why)
            except (HostprepError, OSError) as error:
                if not (outage := self._host.volumes.look()):
                    return EndError("failed", Failure.of_refusal(error))
                self._rendezvous.end_attempt(outage)
            self._was_away, unpaid = True, None

    def _run_attempts(self, is_forced: bool, unpaid: Failure | None) -> NoReturn:
        state = self._state
        self._turn.wait(self._waits, self._rendezvous)
        last = Failure(state.cause, state.reason)
        self._rendezvous.publish(failure=last)
        self._rendezvous.open()
        self._preflight.sweep_orphans()
        self._in_pool.until_confirmed()
        if self._spec.spares:  # the others are up, and would not hear of a failure that came at once
            self._waits.for_peers(self._rendezvous.awaited_for_contact)
        self._in_pool.offer_rank(last, state.failures_in_a_row)
        if self._store.out_of_retries() and state.results_copied is not False:
            raise EndError("failed", policy.exhausted(last, state.failures_in_a_row))
        self._recover_volumes()
        if self._copier.is_owed():
            self._rendezvous.end_attempt(self._finish())
        if unpaid:
            self._carry_out(policy.decide(self._spec, state, unpaid))
        elif is_forced:
            say("not waiting for the health checks, as asked")
        else:
            self._preflight.wait()
        self._copier.require_other_disk()
        self._prepare()
        self._waits.say(f"starting {self._spec.name}" + (f" again: {state.reason}" if state.reason else ""))
        while True:
            try:
                self._meet_peers()
            except RefusalError as refusal:
                self._rendezvous.end_attempt(failure := Failure(refusal.cause, str(refusal)))
                self._carry_out(policy.decide(self._spec, state, failure))
                continue
            failure = self._attempt()
            self._rendezvous.end_attempt(failure)
            self._carry_out(self._decide(failure))
            self._in_pool.until_confirmed()
            if failure.cause == "volume" or self._was_away:
                raise _OutageError(failure)
            self._require_safe_launch()

    def _recover_volumes(self) -> None:
        self._wait_for_volumes()
        if (self._was_away or self._is_unrecovered) and self._safeguards:
            self._safeguards.recover_folders(self._was_away)
        if self._state.cause == "volume":
            self._store.note(NO_FAILURE)
        self._was_away = self._is_unrecovered = False

    def _wait_for_volumes(self) -> None:
        """No option leaves this out. The guard tells of it."""
        volumes = self._host.volumes
        while volumes.look():
            self._was_away = True
            while volumes.outage:
                self._waits.idle()
            self._in_pool.until_confirmed()

    def _require_volumes(self) -> None:
        if outage := self._host.volumes.look():
            raise _OutageError(outage)

    def _require_lease(self) -> None:
        if lapse := self._host.pool.lapse():
            raise _LapseError(lapse)

    def _require_safe_launch(self) -> None:
        self._require_volumes()
        if self._safeguards and (obstacle := self._safeguards.obstacle()):
            raise EndError("failed", obstacle)

    def _take_locks(self) -> None:
        spec, host = self._spec, self._host
        resources = {folder_key(f"output of node {spec.rank}", spec.output_dir): spec.output_dir}
        resources |= {f"gpu/{gpu.label}": f"GPU {gpu.label}" for gpu in host.gpus}
        for key, what in resources.items() if self._role == "peer" else ():  # Ray shares them out itself
            try:
                host.locks.take(key)
            except TakenError as taken:
                if key.startswith("gpu/"):
                    self._turn.give_up(f"{taken.holder} has {what}")
                remedy = "Stop it, or give this job another output_dir or other CUDA_VISIBLE_DEVICES."
                raise EndError("failed", Failure("taken", f"{taken.holder} has {what}", remedy)) from None
        self._has_locks = True

    def _prepare(self) -> None:
        spec, host = self._spec, self._host
        host.gpus = devices.find(host.machine, spec.gpus, dict(os.environ) | spec.env)
        if not self._has_locks:
            self._take_locks()
        self._require_safe_launch()  # before an empty output folder is made in their place
        if not Start.of(self._state.start_token).force:
            requirements.require(host.machine, spec.requires, spec.gpus, spec.output_dir)
        host.prepare()
        if self._safeguards:
            self._safeguards.prepare()
            self._set_up()
            self._build_operators()

    def _set_up(self) -> None:
        """Apart from the launch, so that no rank waits under a timeout while another node downloads."""
        if (spec := self._spec).setup:
            self._rendezvous.publish_busy("it is running the job's setup")
            ending = self._launch(replace(spec, command=spec.setup, deadlines={}, pin=False, runtime=False))
            self._waits.heed_ends()
            if failure := ending.setup_failure():
                if ending.interruption and not self._outage:
                    raise _LapseError(ending.interruption)
                raise _OutageError(self._outage) if self._outage else EndError("failed", failure)

    def _build_operators(self) -> None:
        if (operators := Operators(self._spec)).are_built():
            return
        say(f"building DeepSpeed's operators ({', '.join(self._spec.builders)}), which takes minutes")
        self._rendezvous.publish_busy("it is building DeepSpeed's operators")
        if self._launch(operators.build_spec()).status == 0:
            operators.mark_built()
        elif not self._stop.made:
            say("WARNING: they could not be built; DeepSpeed will try again if it needs them")
        self._waits.heed_ends()

    def _launch(self, spec: JobSpec, safeguards: Safeguards | None = None) -> Ending:
        self._require_volumes()
        self._require_lease()
        attempt = Attempt(spec, self._host, self._store, self._rendezvous, self._waits.tick)
        ending = attempt.run(safeguards)
        self._outage = attempt.outage
        self._preflight.note_survivors(attempt.survivors)
        return ending

    def _meet_peers(self) -> None:
        rendezvous, resumer = self._rendezvous, self._side_work.resumer
        self._copier.before_meeting()
        self._wait_to_launch(lambda: rendezvous.awaited_for_controller(even_as_peer=bool(resumer)))
        self._host.get_ready(self._state)
        self._side_work.make_offer(rendezvous, self._waits.idle)
        checkpoint = Path(self._state.checkpoint or "no checkpoint").name
        self._rendezvous.publish(checkpoint=checkpoint)
        self._wait_to_launch(self._rendezvous.awaited_for_launch)
        self._copier.after_meeting()
        self._side_work.agree(rendezvous, self._waits.idle)
        if not resumer and self._role == "peer" and (others := self._rendezvous.checkpoints()):
            told = ", ".join(f"{host} has {found}" for host, found in others.items())
            say(f"all {len(others) + 1} nodes are ready; this one has {checkpoint}, {told}")
        self._waits.show_running()

    def _wait_to_launch(self, awaited: Callable[[], str | None]) -> None:
        def with_volumes() -> str | None:
            if outage := self._host.volumes.failure:
                raise _OutageError(outage)
            self._require_lease()
            if told := awaited():
                self._turn.think_again()
            return told

        self._waits.for_peers(with_volumes)

    def _attempt(self) -> Failure:
        """Returns only if the job may have to be launched again."""
        spec, resumer, self._has_launched = self._host.spec_for_launch(), self._side_work.resumer, True
        ending = self._launch(resumer.with_arguments(spec) if resumer else spec, self._safeguards)
        is_cut_short = bool(ending.status) or ending.stage != "trained"
        is_stopped = self._stop.made and ending.stage != "refused" and is_cut_short
        failure = ASKED_TO_STOP if is_stopped else ending.failure()
        if failure and self._outage and not is_stopped:
            failure = self._outage
        if failure and not is_stopped:
            failure = without_additions(failure, ending, self._state)
        if self._role == "controller":
            self._wait_for_followers(failure)
        if is_stopped and (outage := self._host.volumes.failure):
            raise self._waits.stopped(f", and {outage.reason}{self._store.what_a_stop_kept()}")
        self._wait_for_volumes()
        if self._safeguards and self._was_away:
            self._safeguards.note_losses(was_away=True)
        self._side_work.settle(self._waits.tick, has_finished=False, is_last=False)
        if self._safeguards:
            self._safeguards.after_launch(is_complete=not failure)
        if is_stopped:
            has_trained = ending.heartbeat and ending.heartbeat.step
            raise self._waits.stopped(self._store.what_a_stop_kept() if has_trained else "")
        if failure := failure or self._waits.for_peers(self._rendezvous.awaited_for_finish):
            return failure
        self._state.failures_in_a_row = self._state.repairs_in_a_row = 0
        self._wait_for_volumes()  # for the last copies
        if spec.copy_to:
            self._side_work.settle(self._waits.tick, has_finished=True, is_last=False)
        return self._finish()

    def _finish(self) -> Failure:
        """Returns only if another node has yet to run to the end."""
        resumer = self._side_work.resumer
        try:
            if failure := self._copier.finish([resumer.copier] if resumer else []):
                return failure
        except RefusalError as refusal:
            raise EndError("failed", Failure(refusal.cause, str(refusal))) from None
        self._state.failures_in_a_row = 0
        raise EndError("finished", NO_FAILURE, is_own=self._spec.rank == 0)

    def _wait_for_followers(self, failure: Failure | None) -> None:
        """Even in a stop: their ranks may still write to the folders, or run to their end."""
        if failure:
            self._rendezvous.end_attempt(failure)
        else:
            self._rendezvous.publish(stage="done")
        while self._rendezvous.has_running_peers():
            self._waits.tick()

    def _decide(self, failure: Failure) -> policy.Decision:
        self._store.note(failure)
        if self._role == "follower":
            return policy.Decision("retry", failure)
        if self._role == "controller":
            self._waits.heed_ends()
            self._waits.for_peers(self._rendezvous.awaited_for_failures)
            failure = replace(self._rendezvous.culprit() or failure, is_free=failure.is_free)
            if failure.cause == "peer":  # which is free, and nobody else would pay
                failure = replace(failure, cause="killed")
        elif failure.cause in SYMPTOMS and not failure.is_free:
            self._waits.for_peers(self._rendezvous.awaited_for_failures)
            if culprit := self._rendezvous.culprit():
                return policy.Decision("retry", culprit)
        return policy.decide(self._spec, self._state, failure)

    def _carry_out(self, decision: policy.Decision) -> None:
        self._in_pool.offer_rank(decision.failure, self._state.repairs_in_a_row)
        if decision.action == "stop":
            raise EndError("failed", decision.failure)
        if decision.action == "repair" or self._state.is_short_of_memory:
            self._host.launcher.dismiss_standby()
        self._store.note(decision.failure)
        self._store.count_restart()
        self._store.time.note_failure(0)
        self._waits.say(decision.announcement)
        self._store.enter("waiting" if decision.action == "repair" else "running")
        # A fault that a check can see is waited out for just as long as it lasts.
        if not (decision.action == "repair" and self._preflight.wait()):
            self._waits.pause(decision.pause)
            self._preflight.wait()

    def _serve_side_work(self) -> None:
        self._side_work.serve()
        self._side_work.tell_of_checkpoints(self._rendezvous)
