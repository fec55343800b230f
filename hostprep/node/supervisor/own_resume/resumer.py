"""Hands the script a checkpoint before each launch, and seals, prunes and copies its saves meanwhile."""

import contextlib
import errno
import threading
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from hostprep.errors import RefusalError
from hostprep.node.supervisor import systemd, workspace
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.output import masked, say
from hostprep.node.supervisor.own_resume import arguments, leftovers, sending
from hostprep.node.supervisor.own_resume.choice import (
    START_OVER,
    Choice,
    Offer,
    agreed_step,
    step_to_catch_up_with,
    unreachable,
)
from hostprep.node.supervisor.own_resume.copies import StoreCopies
from hostprep.node.supervisor.own_resume.store import Launch, Store, paths_of
from hostprep.node.supervisor.rendezvous import Backend, Download
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.channel import Channel
from hostprep.protocol.checkpoint_folder import step_of, steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.manifest import Manifest, manifest_if_any
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints import late_files

_LOOK_SECONDS = 0.25
_PROBE = ".launch-"
# The first node may have made its next offer before the checkpoint had arrived.
_MOST_SENDINGS = 3


class Resumer:
    def __init__(self, spec: JobSpec, states: StateStore, backend: Backend) -> None:
        self._spec, self._states, self._state = spec, states, states.state
        self._store = Store(spec)
        self._backend, self._offering = backend, threading.Lock()
        backend.serve_files(lambda step, name: sending.file_to_send(self._store, step, name), self._receive)
        self.sealer, self.copier = Background(), Background()
        self._launch, self._offer = Launch(), Offer()
        self._copies: StoreCopies | None = None
        self._handed: Path | None = None
        self._made: list[Path] = []
        self._sent: list[tuple[int, str]] = []
        self._catches_up_with: int | None = None
        self._noted: tuple[str, str | None] | None = None
        self.is_launched = False
        self._next_look = 0.0
        self._copying: int | None = None
        self._tried_to_copy: Manifest | None = None

    def make_offer(self, of_first_node: str | None) -> str:
        """It reads the newest checkpoint, and may download it."""
        with self._offering:
            return self._make_offer(of_first_node)

    def _receive(self, step: int, sender: str, download: Download) -> None:
        """Never in the middle of an offer, which would take the checkpoint for another run's."""
        with self._offering:
            sending.receive(self._store, step, sender, download)

    def _make_offer(self, of_first_node: str | None) -> str:
        self._store = Store(self._spec)  # the last launch may have made a link on the pattern's path
        spec, store, self.is_launched = self._spec, self._store, False
        first = None if of_first_node is None else Offer.loads(of_first_node)
        if first and (store.folder / f"{_PROBE}{first.launch_id}").exists():
            self._offer = Offer(follows=True)
            return self._offer.dumps()
        config = RuntimeConfig(spec, replace(self._state))
        self._made = [folder for folder in store.folder.parents if not folder.exists()]
        store.snapshots.make_folders()
        if first and late_files.wait_for_any([store.folder / f"{_PROBE}{first.launch_id}"], store.folder):
            raise late_files.refusal(store.pattern.base)
        self._finish_last_launch()
        if spec.copy_to:
            self._copies = StoreCopies(
                config, store, workspace.environment(spec, workspace.read_secrets(spec))
            )
        if has_stepped_in := leftovers.has_just_stepped_in(config):
            leftovers.set_leftovers_aside(config, store, self._copied(), bool(first and first.saves))
        if first and first.saves and not self._may_have_own_copy(first.run_id):
            steps = [step for step, _ in first.saves]
            self._get_from_first_node(next((it for it in steps if it == self._catches_up_with), steps[0]))
        options = arguments.options_of(spec.arguments) | {"ranks": self._ranks()}
        run_id = first.run_id if first else uuid.uuid4().hex[:12]
        launch = Launch(uuid.uuid4().hex[:12], run_id, config.start.id, systemd.boot_id(), options)
        self._launch, self._choice = launch, Choice(config, store, self._copies, launch)
        has_old_files = self._catches_up_with or (has_stepped_in and self._state.run_ids)
        self._offer = self._choice.offer(may_adopt=not has_old_files)
        if not (self._state.checkpoint or self._catches_up_with):
            copied = self._copies.parts.values() if self._copies else ()
            self._offer = replace(self._offer, leftovers=leftovers.steps_only_here(store, copied))
        if first:
            self._complete_from_first_node(first)
        if not (self._offer.saves or (first and first.saves)):
            self._require_nothing_lost()
        if first is None:
            (store.folder / f"{_PROBE}{launch.id}").touch()
        return self._offer.dumps()

    def agree(self, texts: dict[str, str]) -> None:
        """`texts` are the offers of all nodes, by their names and in rank order."""
        offers, store, state = list(map(Offer.loads, texts.values())), self._store, self._state
        if newest := step_to_catch_up_with(offers):
            self._catch_up(newest)
        try:
            step = agreed_step(offers, list(texts), store.pattern.base)
        except RefusalError as refusal:
            if refusal.cause == "no-checkpoint" and not offers[0].saves:
                self._send_to_first_node(offers, refusal)
            raise
        is_shared = all(offer.follows for offer in offers[1:])
        if not self._offer.follows:
            self._go_back_to(step, offers[0])
            run_id = self._offer.run_id if step is not None else offers[0].run_id
            self._launch = replace(self._launch, id=offers[0].launch_id, run_id=run_id, is_shared=is_shared)
            self._launch = replace(self._launch, borrowed=store.borrowed_in(self._choice.chosen))
            store.begin(self._launch)
            self._warn_unless_shared()
            store.remove_leftovers(_PROBE)
            if step is None:
                store.remove_if_empty(self._made)
        sealed = None if step is None else store.manifests()[step]
        self._handed = store.pattern.base / paths_of(sealed)[0] if sealed else None
        state.run_ids = list(dict.fromkeys([*state.run_ids, sealed.run_id if sealed else offers[0].run_id]))
        state.folders = list(dict.fromkeys([*state.folders, str(store.folder)]))
        state.checkpoint = str(store.path(sealed.step)) if sealed else None
        if (known := state.first_nodes_step or 0) > (step or 0) and state.from_step is None:
            say(f"WARNING: the run had a checkpoint of step {known}, which the nodes can no longer get")
        state.step, state.from_step, state.first_nodes_step, state.stages = step, None, None, {}
        state.is_folder_shared = is_shared
        self.is_launched = True
        self._tried_to_copy = self._catches_up_with = self._noted = None
        if not self._offer.follows:
            say(
                f"resuming from {self._handed}, of step {step}" if sealed else "starting without a checkpoint"
            )

    def note_first_nodes(self, checkpoint: str) -> None:
        """So that the others know what the run had, should the first node be lost."""
        told = checkpoint, self._state.checkpoint
        if self._offer.follows or told == self._noted or not (step := step_of(Path(checkpoint))):
            return
        with contextlib.suppress(OSError):
            own = manifest_if_any(self._store.path(step))
            self._state.first_nodes_step = None if own and sending.is_whole(own) else step
            self._noted = told

    def with_arguments(self, spec: JobSpec) -> JobSpec:
        return (
            replace(spec, command=arguments.command_resuming_from(spec, self._handed))
            if self._handed
            else spec
        )

    def serve(self) -> None:
        now = self._states.clock.monotonic()
        if not self.is_launched or now < self._next_look:
            return
        self._next_look = now + _LOOK_SECONDS
        if not self._offer.follows:
            self.sealer.start(self._seal)
        self.absorb()

    def absorb(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_launched and (steps := steps_in(self._store.folder)):
                self._states.absorb_own_checkpoint(newest := self._store.path(steps[-1]))
                if self._copies and not self._offer.follows and not self.copier.is_busy:
                    self._start_copy(manifest_if_any(newest))

    def seal_the_rest(self, has_finished: bool) -> None:
        """Once the ranks are gone. A job that has finished on all nodes was in no save."""
        snapshots = self._store.snapshots
        announced = [
            save
            for save in Channel(Path(self._spec.state_dir)).announced_saves().values()
            if save.is_owed or (has_finished and save.matches)
        ]
        if self._offer.follows or not self.is_launched:
            return
        with contextlib.suppress(OSError):
            if last := max(announced, key=lambda save: save.step, default=None):
                save = snapshots.current(last.step, (), last.world_size)
                if has_finished or snapshots.is_known_whole(save):
                    snapshots.take(save, is_final=has_finished)
        self._seal()

    def prune(self) -> None:
        """The last pruning may have spared a checkpoint that was being copied."""
        if self._copies and self.is_launched and not self._offer.follows:
            with contextlib.suppress(OSError):
                self._store.prune(self._launch.is_shared, None)

    def _ranks(self) -> str:
        return str(len(self._spec.hosts) * int(self._spec.env.get("HOSTPREP_PROCESSES", "1")))

    def _finish_last_launch(self) -> None:
        """After a power cut, what was not sealed may not have reached the disk."""
        store = self._store
        if (last := store.last_launch()).boot_id == systemd.boot_id() and last.run_id in self._state.run_ids:
            list(store.seal_waiting(last))
        store.drop_waiting()
        store.remove_leftovers(_PROBE)

    def _copied(self) -> list[Manifest]:
        """Without them it could take a step that the run has given up."""
        if self._copies is None:
            return []
        try:
            self._copies.look()
        except OSError as error:
            raise unreachable(self._copies, error) from error
        return list(self._copies.parts.values())

    def _may_have_own_copy(self, run_id: str) -> bool:
        """A node that takes another's place needs that one's part. No other depends on an upload."""
        try:
            return bool(self._copies and self._copies.has_own_part(run_id))
        except OSError:
            return not (self._state.first_nodes_step or self._store.manifests())

    def _get_from_first_node(self, step: int) -> None:
        """A node that has saved parts of its own needs those, so all go back to a step that it has."""
        spec, held = self._spec, self._store.manifests().values()
        has_own = any((sealed.progress or {}).get("node") == spec.rank for sealed in held)
        has_begun = Channel(Path(spec.state_dir)).has_own_save() and not self._state.checkpoint
        if not (has_own or has_begun):
            with _transfer(f"get the checkpoint of step {step} from {spec.hosts[0]}"):
                sending.receive(self._store, step, spec.hosts[0], self._backend.download)

    def _complete_from_first_node(self, first: Offer) -> None:
        own, sender = self._choice.chosen, self._spec.hosts[0]
        if own and (own.step, own.save_id) in first.saves and self._backend.role == "peer":
            with _transfer(f"get the checkpoint of step {own.step} from {sender}"):
                completed = sending.complete(self._store, own, sender, self._backend.download)
            if completed != own:
                self._choice.amend(completed)

    def _catch_up(self, step: int) -> NoReturn:
        """The nodes then meet again, and those with leftovers are like new ones."""
        if self._offer.leftovers:
            self._catches_up_with = step
        for held in self._offer.leftovers:
            leftovers.set_leftover_aside(self._store, held)
        raise RefusalError(f"a node that has joined lacks the checkpoint of step {step}", "peer")

    def _send_to_first_node(self, offers: list[Offer], refusal: RefusalError) -> None:
        """The nodes then meet again. Only the sender can tell that its checkpoint is a shard."""
        spec, saves = self._spec, [offer.saves for offer in offers if offer.saves]
        step, _ = save = max(set.intersection(*map(set, saves)), default=(0, ""))
        sender = next((rank for rank, offer in enumerate(offers) if save in offer.saves), None)
        if sender is None:
            return
        if sender == spec.rank:
            sealed = self._store.manifests().get(step)
            if not (sealed and sending.is_whole(sealed)) or self._sent.count(save) == _MOST_SENDINGS:
                return
            with _transfer(f"send the checkpoint of step {step} to {spec.hosts[0]}"):
                self._backend.send_to_first(step)
            self._sent.append(save)
        reason = f"{spec.hosts[0]} lacks the checkpoint of step {step}, which {spec.hosts[sender]} has"
        raise RefusalError(reason, "peer") from refusal

    def _require_nothing_lost(self) -> None:
        """A new first node cannot know that the one before it had saved."""
        if step := self._state.first_nodes_step:
            raise RefusalError(
                f"the run had a checkpoint of step {step} on the node that was its first, and "
                f"{self._spec.hosts[0]} has none. Put that node back, or restore its {self._store.folder}. "
                f"{START_OVER}",
                "no-checkpoint",
            )

    def _go_back_to(self, step: int | None, first: Offer) -> None:
        chosen = self._choice.chosen
        if step == (chosen and chosen.step):
            return
        try:
            self._choice.go_back_to(step)
        except RefusalError as refusal:
            if refusal.cause != "no-checkpoint" or step is None:
                raise
            self._choice.reject(step, str(refusal))
            raise RefusalError(f"the checkpoint of step {step} is damaged on this node", "peer") from refusal
        if self._spec.rank:
            self._complete_from_first_node(first)

    def _warn_unless_shared(self) -> None:
        if not self._launch.is_shared and not self._copies:
            say(
                f"WARNING: the nodes do not share {self._store.pattern.base}, so the run is lost with a node "
                "that saves what no other does. Set checkpoints.copy_to, or use shared storage."
            )

    def _seal(self) -> None:
        try:
            for _ in self._store.seal_waiting(self._launch):
                self._store.prune(self._launch.is_shared, self._copying)
        except OSError as error:
            self._states.warn_once(f"cannot seal the newest checkpoint in {self._store.folder}: {error}")

    def _start_copy(self, sealed: Manifest | None) -> None:
        """A slow copy passes over the checkpoints that were sealed meanwhile."""
        if sealed and sealed != self._tried_to_copy:
            self._tried_to_copy, self._copying = sealed, sealed.step
            self.copier.start(lambda: self._copy(sealed))

    def _copy(self, sealed: Manifest) -> None:
        state, copies = self._state, self._copies
        assert copies is not None
        try:
            copies.upload(sealed, self._launch.is_shared)
            state.copied_step, state.copy_problem = sealed.step, ""
        except (OSError, RefusalError, ValueError) as error:
            problem = f"copying the checkpoint of step {sealed.step} to {copies.where} failed: {error}"
            state.copy_problem = masked(problem, workspace.read_secrets(self._spec).values())
            say(f"WARNING: {state.copy_problem}")
        self._copying = None


@contextlib.contextmanager
def _transfer(purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "disk-full" if error.errno == errno.ENOSPC else "peers-unreachable"
        raise RefusalError(f"cannot {purpose}: {error}", cause) from error
