"""A whole checkpoint from another node, for one that shares no folder with it and has none of its own."""

import os
import re
import shutil
from pathlib import Path

from hostprep.atomic import sync
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.own_resume.store import Store
from hostprep.node.supervisor.rendezvous import Download
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import set_aside
from hostprep.protocol.manifest import FILE_NAME, Manifest
from hostprep.wording import size_text

_DRAFT = ".restoring"
_SHARD = re.compile(r"\.distcp$|_states\.pt$|(rank|shard|node|proc)[-_]?\d", re.IGNORECASE)
_RANDOM_STATE = re.compile(r"(random_states?|rng(_state)?)[-_]?\d*")
_NO_SHARD = re.compile(rf"{_RANDOM_STATE.pattern}|\d+-of-\d+|(step|epoch|iter)[-_=]?\d+|\d+\.\d+")


def is_whole(sealed: Manifest) -> bool:
    """Unless a file's name shows that it is one rank's, or the weights were left to another node."""
    names = [name for name, file in sealed.files.items() if not manifest.is_note(name, file.size)]
    numbers = {int(number) for name in names for number in re.findall(r"\d+", _NO_SHARD.sub("", name))}
    has_weights = not all(map(_RANDOM_STATE.search, names))
    return has_weights and not any(map(_SHARD.search, names)) and not numbers.issuperset(sealed.ranks)


def file_to_send(store: Store, step: int, name: str) -> Path | None:
    sealed = manifest.manifest_if_any(store.path(step))
    return store.path(step) / name if sealed and name in (FILE_NAME, *sealed.files) else None


def receive(store: Store, step: int, sender: str, download: Download) -> None:
    """If it is whole, and not here yet. What an earlier try has received of the same save is kept."""
    (draft := store.folder / _DRAFT).mkdir(parents=True, exist_ok=True)
    (draft / FILE_NAME).unlink(missing_ok=True)
    download(step, FILE_NAME, draft / FILE_NAME)
    sealed, held = manifest.manifest_if_any(draft), manifest.manifest_if_any(store.path(step))
    if not (sealed and is_whole(sealed)) or (
        held and held.save_id == sealed.save_id and not store.damage(step)
    ):
        return shutil.rmtree(draft)
    say(f"getting the checkpoint of step {step} ({size_text(sealed.size)}) from {sender}")
    if not (mark := draft / f".sent-{sealed.save_id}").exists():
        shutil.rmtree(draft)
        draft.mkdir()
        mark.touch()
    for name in sealed.files:
        _receive_file(sealed, name, draft, download)
    mark.unlink()
    manifest.write_manifest(draft, sealed)
    set_aside(store.folder, step)
    draft.rename(store.path(step))
    sync(store.folder)
    return store.prune(is_shared=False, busy=step)


def _receive_file(sealed: Manifest, name: str, draft: Path, download: Download) -> None:
    path, expected = draft / name, sealed.files[name]
    path.parent.mkdir(parents=True, exist_ok=True)
    if manifest.is_note(name, expected.size):
        path.unlink(missing_ok=True)
    download(sealed.step, name, path)
    if damage := manifest.damage(draft, name, expected):
        path.unlink()
        raise OSError(damage)
    # A later file would pass for a save of this node's own.
    changed = (sealed.progress or {})["changed"]
    os.utime(path, ns=(changed, changed))
    sync(path)
