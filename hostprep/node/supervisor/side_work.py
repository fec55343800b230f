"""What the supervisor does beside each attempt: it seals a script's own checkpoints, and copies `outputs`."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.copying.copier import Copier
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.own_resume.resumer import Resumer
from hostprep.node.supervisor.rendezvous import Backend, Rendezvous
from hostprep.node.supervisor.signals import StopRequest
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.job_spec import JobSpec


class _TimeIsUpError(Exception):
    pass


class SideWork:
    def __init__(
        self, spec: JobSpec, store: StateStore, stop: StopRequest, copier: Copier, backend: Backend
    ) -> None:
        self._spec, self._store, self._stop = spec, store, stop
        self._copier, self._backend = copier, backend
        self._is_settling = False
        self._stop_began: float | None = None

    @cached_property
    def resumer(self) -> Resumer | None:
        """Not before it is needed, since it looks at the job's folders."""
        return Resumer(self._spec, self._store, self._backend) if self._spec.resume_checkpoints else None

    @property
    def is_writing(self) -> bool:
        """From any thread, so it makes no resumer."""
        resumer = vars(self).get("resumer")
        own = [resumer.sealer, resumer.copier] if resumer else []
        return any(work.is_busy for work in (self._copier.background, *own))

    def make_offer(self, rendezvous: Rendezvous, idle: Callable[[], None]) -> None:
        if resumer := self.resumer:
            first = rendezvous.first_offer()
            (background := Background()).start(lambda: resumer.make_offer(first))
            rendezvous.publish(offer=background.wait(idle))

    def agree(self, rendezvous: Rendezvous, idle: Callable[[], None]) -> None:
        if resumer := self.resumer:
            offers = rendezvous.offers()
            (background := Background()).start(lambda: resumer.agree(offers))
            background.wait(idle)

    def serve(self) -> None:
        if self._stop.made and self._stop_began is None:
            self._stop_began = self._store.clock.monotonic()
        is_ending = self._is_settling or self._store.state.results_copied is not None
        for work in (self.resumer, self._copier) if not is_ending else ():
            if work:
                work.serve()

    def tell_of_checkpoints(self, rendezvous: Rendezvous) -> None:
        if self.resumer and self.resumer.is_launched:
            rendezvous.publish(checkpoint=Path(self._store.state.checkpoint or "no checkpoint").name)
            self.resumer.note_first_nodes(rendezvous.first_checkpoint())

    def settle(self, tick: Callable[[], None], has_finished: bool, is_last: bool) -> None:
        """After an attempt. Only the job's end waits for copies; a relaunch would lose the time."""
        clock, resumer = self._store.clock, self.resumer
        if self._store.state.results_copied is not None:  # the last copy has taken everything over
            return resumer.prune() if resumer and not resumer.copier.is_busy else None
        deadline = clock.monotonic() + (self._spec.deadlines.get("save") or math.inf)

        def wait(background: Background) -> None:
            def tick_until_late() -> None:
                tick()
                is_late = self._stop_began and clock.monotonic() > self._stop_began + self._spec.stop_timeout
                if is_late or self._stop.at_once or clock.monotonic() > deadline:
                    raise _TimeIsUpError

            background.wait(tick_until_late)

        self._is_settling = True
        try:
            if resumer:
                resumer.sealer.wait(tick)
                resumer.sealer.start(lambda: resumer.seal_the_rest(has_finished))
                resumer.sealer.wait(tick)
                resumer.absorb()
            if resumer and is_last:
                wait(resumer.copier)
                resumer.absorb()
                wait(resumer.copier)
                resumer.prune()
            if self._copier.has_outputs and is_last:
                wait(self._copier.background)
                self._copier.background.start(self._copier.copy_outputs)
                wait(self._copier.background)
        except _TimeIsUpError:
            self._store.state.copy_problem = "there was no time left for the last copy"
            say(f"WARNING: {self._store.state.copy_problem}")
        finally:
            self._is_settling = False
