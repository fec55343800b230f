"""A checkpoint from another node, for one that shares no folder with it and has none, or only a part."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from hostprep.atomic import sync
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.own_resume.store import BORROWED, Store, paths_of
from hostprep.node.supervisor.rendezvous import Download
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import set_aside
from hostprep.protocol.manifest import FILE_NAME, Manifest
from hostprep.runtime.checkpoints.snapshots import without_numbers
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
    draft = store.folder / _DRAFT
    sealed, held = _senders_manifest(step, draft, download), manifest.manifest_if_any(store.path(step))
    if not (sealed and is_whole(sealed)) or (
        held and held.save_id == sealed.save_id and not store.damage(step)
    ):
        return shutil.rmtree(draft)
    say(f"getting the checkpoint of step {step} ({size_text(sealed.size)}) from {sender}")
    _receive_files(sealed, draft, download)
    manifest.write_manifest(draft, sealed)
    set_aside(store.folder, step)
    draft.rename(store.path(step))
    sync(store.folder)
    return store.prune(is_shared=False, busy=step)


def complete(store: Store, own: Manifest, sender: str, download: Download) -> Manifest:
    """Adds to this node's part the kinds of file that only the first saves, such as the weights."""
    draft, step, progress = store.folder / _DRAFT, own.step, own.progress or {}
    first, kinds = _senders_manifest(step, draft, download), set(map(without_numbers, own.files))
    names = [
        name
        for name in (first.files if first and first.save_id == own.save_id else ())
        if without_numbers(name) not in kinds and not store.pattern.is_best(store.pattern.base / name)
    ]
    if first and names:
        added = replace(own, files={name: first.files[name] for name in names})
        say(f"getting the rest of the checkpoint of step {step} ({size_text(added.size)}) from {sender}")
        _receive_files(added, draft, download)
        for name in names:
            (target := store.path(step) / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(target)
            sync(target.parent)
        paths = [path for path in paths_of(first) if any(Path(name).is_relative_to(path) for name in names)]
        facts = {
            "paths": list(dict.fromkeys([*paths, *paths_of(own)])),
            BORROWED: [*progress.get(BORROWED, []), *names],
        }
        own = replace(own, files=own.files | added.files, progress=progress | facts)
        manifest.write_manifest(store.path(step), own)
    shutil.rmtree(draft)
    return own


def _senders_manifest(step: int, draft: Path, download: Download) -> Manifest | None:
    draft.mkdir(parents=True, exist_ok=True)
    (draft / FILE_NAME).unlink(missing_ok=True)
    download(step, FILE_NAME, draft / FILE_NAME)
    return manifest.manifest_if_any(draft)


def _receive_files(sealed: Manifest, draft: Path, download: Download) -> None:
    if not (mark := draft / f".sent-{sealed.save_id}").exists():
        shutil.rmtree(draft)
        draft.mkdir()
        mark.touch()
    for name in sealed.files:
        _receive_file(sealed, name, draft, download)
    mark.unlink()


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
