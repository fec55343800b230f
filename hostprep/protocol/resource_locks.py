"""Locks on this node's GPUs and folders, which end with the process that took them.

Each is the name of an abstract socket: it needs no file that all users may write, and is never stale.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import socket
from pathlib import Path


class TakenError(Exception):
    def __init__(self, holder: str) -> None:
        self.holder = holder


def folder_key(kind: str, folder: str | Path) -> str:
    return f"{kind}/{os.path.realpath(folder)}"


def holder_of(key: str) -> str | None:
    found = re.search(rf"@{_name(key)}/(\S+)", Path("/proc/net/unix").read_text(errors="replace"))
    return f"job {found[1]}" if found else None


def _name(key: str) -> str:
    return f"hostprep/{hashlib.sha256(os.fsencode(key)).hexdigest()[:24]}"


class ResourceLocks:
    def __init__(self, job: str) -> None:
        self._job = job
        self._sockets: list[socket.socket] = []

    def take(self, key: str) -> None:
        name = _name(key)
        try:
            self._bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise TakenError(holder_of(key) or "another job") from None
        self._bind(f"{name}/{self._job}")

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _bind(self, name: str) -> None:
        self._sockets.append(socket.socket(socket.AF_UNIX))
        self._sockets[-1].bind(f"\0{name}")
