"""Copies a finished run's last checkpoints, if the copy beside the training has failed or run out of time."""

from pathlib import Path

from hostprep.node.supervisor.own_resume.copies import StoreCopies
from hostprep.node.supervisor.own_resume.store import Alone, Store
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.manifest import Manifest, manifest_if_any
from hostprep.protocol.resume_pattern import is_store
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints, Owner


def copy_last_checkpoint(spec: JobSpec, state: JobState, env: dict[str, str]) -> None:
    if not (state.checkpoint and (sealed := manifest_if_any(Path(state.checkpoint)))):
        return
    config = RuntimeConfig(spec, state)
    if spec.resume_checkpoints:
        is_shared = (store := Store(spec)).last_launch().is_shared
        if not (is_shared and spec.rank):
            StoreCopies(config, store, env).upload(sealed, is_shared)
    else:
        _copy_sealed(config, last := Path(state.checkpoint).parent, sealed, env)
        # A script that trains several models may leave each as nothing but its folder's checkpoint.
        for folder in (at for at in map(Path, state.folders) if at != last and not is_store(at)):
            found = (manifest_if_any(folder / f"checkpoint-{step}") for step in reversed(steps_in(folder)))
            if newest := next((it for it in found if it and it.run_id in state.run_ids), None):
                _copy_sealed(config, folder, newest, env)
    state.copied_step = sealed.step


def _copy_sealed(config: RuntimeConfig, folder: Path, sealed: Manifest, env: dict[str, str]) -> None:
    is_whole = len(sealed.ranks) == sealed.world_size
    if is_whole and config.job.rank:
        return
    checkpoints = Checkpoints(folder, Alone())
    checkpoints.owner = Owner(sealed.train_call, sealed.run_id)
    copies = Copies(config, checkpoints, env=env)
    there = copies.parts_for(sealed.step, lambda _: sealed.ranks)
    if not any(part.save_id == sealed.save_id for part in there.values()):
        copies.ending = "" if is_whole else f".ranks-{sealed.ranks[0]}-{sealed.ranks[-1]}"
        copies.upload(sealed.step)
