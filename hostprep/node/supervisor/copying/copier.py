"""The steps that `checkpoints.copy_to` adds to a job's lifecycle."""

import math
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from hostprep.errors import RefusalError
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.copying.last_checkpoint import copy_last_checkpoint
from hostprep.node.supervisor.copying.place_checks import PlaceChecks
from hostprep.node.supervisor.copying.results import ResultCopies
from hostprep.node.supervisor.failure import NO_FAILURE, Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import masked, say
from hostprep.node.supervisor.rendezvous import Backend, Rendezvous
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.waits import Waits
from hostprep.node.supervisor.workspace import read_secrets
from hostprep.protocol.job_state import LEVELS

_TRY_AGAIN_SECONDS = (2, 60)  # at first, and at the most
_NO_ANSWER_SECONDS = 30
_COPYING = "training has ended, and its results are being copied"
_NOT_COPIED = "training has ended, but its results are not copied"
_KEEP_THE_NODE = "Keep this node, and check checkpoints.copy_to. A restart does not train again."


class Copier:
    def __init__(
        self, host: MemberHost, store: StateStore, backend: Backend, rendezvous: Rendezvous, waits: Waits
    ) -> None:
        self._spec, self._stop, self._store, self._state = host.spec, host.stop, store, store.state
        self._names, self._rank, self._role = backend.names, backend.rank, backend.role
        self._rendezvous, self._waits = rendezvous, waits
        self.background = Background()
        self._checkpoint = store.state.checkpoint  # with which `outputs` were last copied
        self._is_judged = self._is_prepared = False
        self._token = ""
        self._stop_deadline = math.inf

    @cached_property
    def _results(self) -> ResultCopies:
        return ResultCopies(self._spec, self._state)

    @cached_property
    def _checks(self) -> PlaceChecks:
        return PlaceChecks(self._spec, self._state, self._results)

    def require_other_disk(self) -> None:
        if self._spec.copy_to and not self._is_judged:
            self._look(lambda: self._checks.require_other_disk())
            self._is_judged = True
        elif not self._spec.copy_to:
            self._state.copied_step = self._state.copy_warning = self._state.results_copied = None

    def before_meeting(self) -> None:
        if not self._spec.copy_to:
            return
        rendezvous, state = self._rendezvous, self._state
        rendezvous.publish(results="none")
        if self._role != "follower" and not self._is_prepared:
            # Saved first, or a supervisor that is killed would take its own results for another run's.
            is_known, state.results_id = bool(state.results_id), state.results_id or uuid.uuid4().hex[:12]
            self._store.save()
            if not (is_known and state.ended is not None):
                self._look(self._prepare)
            self._is_prepared = True
        if self._rank == 0 and len(self._names) > 1:
            self._token = self._look(self._checks.leave_token)
            rendezvous.publish(copy_token=self._token)
        elif self._rank:
            self._waits.for_peers(lambda: rendezvous.awaited_for_controller(even_as_peer=True))
            token = rendezvous.peers()[0].copy_token

            def is_current() -> bool:
                return (rendezvous.peers()[0].copy_token, rendezvous.peers()[0].stage) == (token, "ready")

            self._look(lambda: self._checks.require_token(token, self._names[0], is_current))

    def after_meeting(self) -> None:
        self._state.results_copied = None
        if self._token:
            Background().start(self._checks.remove_tokens)

    def serve(self) -> None:
        self._is_out_of_time()
        if self._is_prepared and LEVELS.get(self._state.resume) == 3:
            self._store.warn_once("at level 3, copy_to gets the results at the job's end, and no checkpoints")
        if self.has_outputs and self._state.checkpoint != self._checkpoint and not self.background.is_busy:
            self._checkpoint = self._state.checkpoint
            if self._checkpoint:
                self.background.start(self.copy_outputs)

    @property
    def has_outputs(self) -> bool:
        """To copy now. The last copy takes them along."""
        is_training = self._is_prepared and self._state.results_copied is None
        return bool(self._spec.outputs and self._spec.copy_to and is_training)

    def copy_outputs(self) -> None:
        try:
            self._results.copy_outputs()
        except (OSError, RefusalError) as error:
            self._state.copy_problem = self._masked(
                f"copying the outputs to {self._spec.copy_to} failed: {error}"
            )
            say(f"WARNING: {self._state.copy_problem}")
        else:
            if self._state.copy_problem.startswith("copying the outputs"):
                self._state.copy_problem = ""

    def is_owed(self) -> bool:
        """Whether an earlier supervisor left only the last copy undone."""
        state = self._state
        if state.results_copied is not False or state.from_step is not None or self._role == "follower":
            return False
        return not self._look(self._are_results_gone)

    def finish(self, others: list[Background]) -> Failure | None:
        """Once the command has ended well on all nodes. Returns why it has to be launched again, if so."""
        state, rendezvous = self._state, self._rendezvous
        self.require_other_disk()
        if self._role == "follower" or not self._spec.copy_to:
            return None
        state.results_copied, state.has_finished = False, True
        self._store.enter("running", copying := Failure("", _COPYING))
        rendezvous.publish(stage="done", results="owed", failure=copying)
        # The first node goes first, so that the others can leave out what it has copied.
        relaunch = self._wait_for_nodes([0])
        self._copy_until_done([self.background, *others])
        rendezvous.publish(results="copied")
        relaunch = relaunch or self._wait_for_nodes(range(len(self._names)))
        state.results_copied = None if relaunch else True
        return relaunch

    def _prepare(self) -> None:
        try:
            self._results.prepare()
        except OSError as error:
            say(self._masked(f"WARNING: cannot read the results in {self._spec.copy_to}: {error}"))

    def _copy_until_done(self, earlier: list[Background]) -> None:
        state, clock = self._state, self._store.clock
        pause, longest = _TRY_AGAIN_SECONDS
        why: Failure | None = None
        for background in earlier:
            self._wait_for_upload(background)
        while True:
            self.background.start(self._copy_all)
            try:
                self._wait_for_upload(self.background)
                break
            except (OSError, ValueError) as error:
                problem = self._masked(f"copying to {self._spec.copy_to} failed: {error}")
            # The problem's words differ from try to try, and each new reason would be logged.
            why = why or Failure("copy-unreachable", f"{_NOT_COPIED}: {problem}", _KEEP_THE_NODE)
            state.copy_problem = problem
            if not self._spec.repairs:
                raise RefusalError(f"{why.reason}. {why.remedy}", why.cause)
            self._waits.show(why)
            self._rendezvous.publish_busy(why.reason)
            until, pause = clock.monotonic() + pause, min(2 * pause, longest)
            while clock.monotonic() < until:
                self._waits.idle()
        state.copy_problem = ""
        self._store.enter("running", NO_FAILURE)

    def _copy_all(self) -> None:
        if self._are_results_gone():
            raise OSError(f"the run's files are no longer in {self._spec.output_dir}")
        self._checks.require_still_apart()
        copy_last_checkpoint(self._spec, self._state, self._results.env)
        self._results.copy_all()

    def _are_results_gone(self) -> bool:
        """As they are where a volume is not mounted."""
        output = Path(self._spec.output_dir).resolve()
        known = map(Path, [*self._state.saved, *filter(None, [self._state.checkpoint])])
        had_some = any(path.resolve().is_relative_to(output) for path in known)
        return had_some and not (output.is_dir() and any(output.iterdir()))

    def _wait_for_upload(self, background: Background) -> None:
        def tick() -> None:
            if self._is_out_of_time():
                self._waits.idle()
            self._waits.tick()
            self._store.refresh()

        background.wait(tick)

    def _is_out_of_time(self) -> bool:
        """A stop has the job's `stop_timeout`, from the first call that sees it."""
        now = self._store.clock.monotonic()
        if self._stop.made:
            self._stop_deadline = min(self._stop_deadline, now + self._spec.stop_timeout)
        return self._stop.at_once or now > self._stop_deadline

    def _wait_for_nodes(self, ranks: Sequence[int]) -> Failure | None:
        rendezvous = self._rendezvous

        def awaited() -> str | Failure | None:
            rendezvous.open()
            peers = rendezvous.peers()
            for rank, peer in peers.items():
                if peer.results == "none" and peer.stage in ("busy", "ready"):
                    return Failure("peer", f"{self._names[rank]} has not run to the end")
            if any(peer.stage == "finished" for peer in peers.values()):
                return None
            done = {self._rank, *(rank for rank, peer in peers.items() if peer.results == "copied")}
            late = [rank for rank in ranks if rank not in done]
            return rendezvous.describe(late) if late else None

        return self._waits.for_peers(awaited) if self._role == "peer" else None

    def _look(self, work: Callable[[], Any]) -> Any:
        """In a thread, since a dead server blocks whoever touches its mount."""
        clock, before = self._store.clock, self._store.noted()
        late = clock.monotonic() + _NO_ANSWER_SECONDS

        def idle() -> None:
            self._waits.idle()
            if clock.monotonic() > late:
                reason = f"checking {self._spec.copy_to} takes long"
                self._waits.show(Failure("copy-unreachable", reason, "See whether its server answers."))

        (background := Background()).start(work)
        result = background.wait(idle)
        if self._state.phase == "waiting":
            self._store.enter("running", before)
        return result

    def _masked(self, text: str) -> str:
        return masked(text, read_secrets(self._spec).values())
