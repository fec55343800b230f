"""A sealed checkpoint from a node that has it whole, for the nodes that lack it.

It arrives in a draft, which takes the checkpoint's name only once every node has verified its own. What an
earlier launch had received of the same save is kept. Every rank makes the same calls.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from hostprep.atomic import free_bytes, sync
from hostprep.errors import RefusalError
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import set_aside
from hostprep.protocol.manifest import Manifest
from hostprep.runtime.checkpoints.disk_space import megabytes
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.transfer import Offsets, Transfer

T = TypeVar("T")

_DRAFT = ".restoring"  # as for a restore from the copy, which has another mark
_MARGIN = 1.05
# A file that was begun before a power cut may turn out to hold wrong bytes, and is then sent whole.
_ROUNDS = 2


class Peers:
    def __init__(self, checkpoints: Checkpoints, node: str) -> None:
        """`node` names this one in messages."""
        self._checkpoints, self._ranks, self._node = checkpoints, checkpoints.ranks, node
        self._draft = checkpoints.folder / _DRAFT
        self._verified: set[str] = set()
        self._blocks: list[int] = []

    def fetch(self, step: int, senders: dict[int, int], sealed: Manifest | None) -> None:
        """`senders` are by receiver, each a folder's first rank. A receiver passes its sender's manifest."""
        checkpoints, rank = self._checkpoints, self._ranks.rank
        self._verified = set()
        checkpoints.by_leader(lambda: self._begin(step, sealed) if sealed else None)
        for sent in range(_ROUNDS + 1):
            lacking = self._at_length(lambda: self._lacking(sealed) if sealed else {}, self._blocks.__len__)
            wanted = self._ranks.gather(lacking if checkpoints.is_leader else {})
            if not any(wanted):
                break
            checkpoints.by_leader(partial(self._require_fit, sealed, lacking, sent))
            outgoing = {receiver: wanted[receiver] for receiver, it in senders.items() if it == rank}
            incoming = {senders[rank]: lacking} if sealed else {}
            self._run(Transfer(checkpoints.links, checkpoints.path(step), self._draft, outgoing, incoming))
            # No checksum holds for a note, so it counts as it came.
            self._verified |= {name for name in lacking if sealed and _is_note(sealed, name)}
        checkpoints.by_leader(lambda: self._put_in_place(step, sealed) if sealed else None)

    def drop_draft(self) -> None:
        self._checkpoints.by_leader(lambda: shutil.rmtree(self._draft, ignore_errors=True))

    def _begin(self, step: int, sealed: Manifest) -> None:
        mark = self._draft / f".sent-{sealed.save_id}-{step}"
        if not mark.exists():
            shutil.rmtree(self._draft, ignore_errors=True)
            self._draft.mkdir()
            mark.touch()
        # Of a damaged or unsealed part, most files are right. Each is verified like one that was sent.
        for name, size in manifest.list_files(self._checkpoints.path(step)).items():
            if name in sealed.files and size == sealed.files[name].size:
                with contextlib.suppress(OSError):
                    (self._draft / name).parent.mkdir(parents=True, exist_ok=True)
                    os.link(self._checkpoints.path(step) / name, self._draft / name)

    def _lacking(self, sealed: Manifest) -> Offsets:
        sizes, lacking = manifest.list_files(self._draft), {}
        for name in sorted(sealed.files.keys() - self._verified):
            size, expected = sizes.get(name), sealed.files[name]
            if size is None or _is_note(sealed, name):
                lacking[name] = 0
            elif size < expected.size:
                lacking[name] = size
            elif manifest.damage(self._draft, name, expected, self._blocks.append):
                (self._draft / name).unlink()
                lacking[name] = 0
            else:
                sync(self._draft / name)
                self._verified.add(name)
        return lacking

    def _require_fit(self, sealed: Manifest | None, lacking: Offsets, sent: int) -> None:
        if not (sealed and lacking):
            return
        what, folder = f"checkpoint-{sealed.step}", self._checkpoints.folder
        if sent == _ROUNDS:
            raise OSError(errno.EIO, f"{min(lacking)} of {what} has twice arrived damaged on {self._node}")
        needed = _MARGIN * sum(sealed.files[name].size - offset for name, offset in lacking.items())
        if (free := free_bytes(folder)) is not None and free < needed:
            raise RefusalError(
                f"{folder} on {self._node} has {megabytes(free)} free, and needs {megabytes(needed)} for "
                f"{what} from another node. Free some space there.",
                "disk-full",
            )

    def _run(self, transfer: Transfer) -> None:
        self._at_length(transfer.run, lambda: transfer.received)

    def _at_length(self, work: Callable[[], T], progress: Callable[[], object]) -> T:
        """A failure on any node reaches every rank."""
        return self._checkpoints.by_leader(self._checkpoints.at_length(work, progress).result)

    def _put_in_place(self, step: int, sealed: Manifest) -> None:
        sizes = manifest.list_files(self._draft)
        deleted = {name for name, file in sealed.files.items() if file.size and not sizes[name]}  # notes
        for name in (sizes.keys() - sealed.files.keys()) | deleted:
            (self._draft / name).unlink()
        manifest.write_manifest(self._draft, sealed)
        set_aside(self._checkpoints.folder, step)
        self._draft.rename(self._checkpoints.path(step))
        sync(self._checkpoints.folder)


def _is_note(sealed: Manifest, name: str) -> bool:
    return manifest.is_note(name, sealed.files[name].size)
