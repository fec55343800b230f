"""Hands the script a checkpoint before each launch, and seals, prunes and copies its saves meanwhile."""

import contextlib
import uuid
from dataclasses import replace
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.node.supervisor import systemd, workspace
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.output import masked, say
from hostprep.node.supervisor.own_resume import arguments
from hostprep.node.supervisor.own_resume.choice import Choice, Offer, agreed_step
from hostprep.node.supervisor.own_resume.copies import StoreCopies
from hostprep.node.supervisor.own_resume.store import Launch, Store, paths_of
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.channel import Channel
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.manifest import Manifest, manifest_if_any
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints import late_files

_LOOK_SECONDS = 0.25
_PROBE = ".launch-"


class Resumer:
    def __init__(self, spec: JobSpec, states: StateStore) -> None:
        self._spec, self._states, self._state = spec, states, states.state
        self._store = Store(spec)
        self.sealer, self.copier = Background(), Background()
        self._launch, self._offer = Launch(), Offer()
        self._copies: StoreCopies | None = None
        self._handed: Path | None = None
        self._made: list[Path] = []
        self._is_launched = False
        self._next_look = 0.0
        self._copying: int | None = None
        self._tried_to_copy: Manifest | None = None

    def make_offer(self, of_first_node: str | None) -> str:
        """It reads the newest checkpoint, and may download it."""
        self._store = Store(self._spec)  # the last launch may have made a link on the pattern's path
        spec, store, self._is_launched = self._spec, self._store, False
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
        options = arguments.options_of(spec.arguments) | {"ranks": self._ranks()}
        run_id = first.run_id if first else uuid.uuid4().hex[:12]
        launch = Launch(uuid.uuid4().hex[:12], run_id, config.start.id, systemd.boot_id(), options)
        self._launch, self._choice = launch, Choice(config, store, self._copies, launch)
        self._offer = self._choice.offer()
        if first is None:
            (store.folder / f"{_PROBE}{launch.id}").touch()
        return self._offer.dumps()

    def agree(self, texts: dict[str, str]) -> None:
        """`texts` are the offers of all nodes, by their names and in rank order."""
        offers, store, state = list(map(Offer.loads, texts.values())), self._store, self._state
        step = agreed_step(offers, list(texts), store.pattern.base)
        is_shared = all(offer.follows for offer in offers[1:])
        if not self._offer.follows:
            self._go_back_to(step)
            run_id = self._offer.run_id if step is not None else offers[0].run_id
            self._launch = replace(self._launch, id=offers[0].launch_id, run_id=run_id, is_shared=is_shared)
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
        state.step, state.from_step, state.stages = step, None, {}
        self._is_launched, self._tried_to_copy = True, None
        if not self._offer.follows:
            say(
                f"resuming from {self._handed}, of step {step}" if sealed else "starting without a checkpoint"
            )

    def with_arguments(self, spec: JobSpec) -> JobSpec:
        return (
            replace(spec, command=arguments.command_resuming_from(spec, self._handed))
            if self._handed
            else spec
        )

    def serve(self) -> None:
        now = self._states.clock.monotonic()
        if not self._is_launched or now < self._next_look:
            return
        self._next_look = now + _LOOK_SECONDS
        if not self._offer.follows:
            self.sealer.start(self._seal)
        self.absorb()

    def absorb(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_launched and (steps := steps_in(self._store.folder)):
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
        if self._offer.follows or not self._is_launched:
            return
        with contextlib.suppress(OSError):
            if last := max(announced, key=lambda save: save.step, default=None):
                save = snapshots.current(last.step, (), last.world_size)
                if has_finished or snapshots.is_known_whole(save):
                    snapshots.take(save, is_final=has_finished)
        self._seal()

    def prune(self) -> None:
        """The last pruning may have spared a checkpoint that was being copied."""
        if self._copies and self._is_launched and not self._offer.follows:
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

    def _go_back_to(self, step: int | None) -> None:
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

    def _warn_unless_shared(self) -> None:
        if not self._launch.is_shared and not self._copies:
            say(
                f"WARNING: the nodes do not share {self._store.pattern.base}, so the job resumes only if "
                "each saves what it loads, and one lost node loses the run. Set checkpoints.copy_to, or use "
                "shared storage."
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
