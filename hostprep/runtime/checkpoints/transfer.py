"""Files from one node's folder to another's, in pieces, through the ranks that lead those folders."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol

_PIECE = 4 * 2**20  # torch's TCPStore takes values of up to 8 MiB
_END = b""

Offsets = dict[str, int]  # where to begin in each file, by its name


class Links(Protocol):
    """Messages between two ranks, in order."""

    def send(self, receiver: int, data: bytes) -> None:
        """Waits while many are unread."""

    def receive(self, sender: int) -> bytes: ...


@dataclass
class Transfer:
    """One rank's share. A file that cannot be read arrives cut short, or not at all."""

    links: Links
    source: Path
    target: Path
    outgoing: dict[int, Offsets] = field(default_factory=dict)  # by the other rank, in the order to go by
    incoming: dict[int, Offsets] = field(default_factory=dict)
    received: int = 0  # bytes

    def run(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(self._send_all)
            errors = [
                self._receive(sender, name, offset)
                for sender, offsets in self.incoming.items()
                for name, offset in offsets.items()
            ]
            sending.result()
        for error in filter(None, errors):
            raise error

    def _send_all(self) -> None:
        for receiver, offsets in self.outgoing.items():
            for name, offset in offsets.items():
                with contextlib.suppress(OSError), open(self.source / name, "rb") as file:
                    file.seek(offset)
                    while piece := file.read(_PIECE):
                        self.links.send(receiver, piece)
                self.links.send(receiver, _END)

    def _receive(self, sender: int, name: str, offset: int) -> OSError | None:
        pieces = iter(lambda: self.links.receive(sender), _END)
        try:
            with _opened_at(self.target / name, offset) as file:
                for piece in pieces:
                    self.received += file.write(piece)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            for piece in pieces:  # or the sender would wait for ever
                self.received += len(piece)
            return error
        return None


def _opened_at(path: Path, offset: int) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not offset:
        path.unlink(missing_ok=True)  # it may be a link to a checkpoint's file
    return open(path, "ab")
