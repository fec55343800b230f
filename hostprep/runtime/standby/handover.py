"""How a standby is started, and how it is told to go. The supervisor does both, and so does a launcher."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from hostprep.protocol.variables import STANDBY_VARIABLE

# These differ from one launch to the next, and no library reads them as it is imported.
OF_ONE_LAUNCH = frozenset(("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"))
_FLAGS = ("-u", "-B", "-O", "-OO", "-s")


class Rank(TypedDict):
    """As the launcher started it last time."""

    argv: list[str]
    env: dict[str, str | None]  # where it differs from the launcher's
    has_session: bool


class Command(NamedTuple):
    head: list[str]  # up to the script or module
    target: str
    is_module: bool
    args: list[str]


def parsed(argv: Sequence[str]) -> Command | None:
    """None unless it is a Python that runs a file or a module, and loads sitecustomize."""
    at = 1
    while at < len(argv) and argv[at] in _FLAGS:
        at += 1
    is_module = argv[at : at + 1] == ["-m"]
    at += is_module
    if at >= len(argv) or argv[at].startswith("-") or not os.path.basename(argv[0]).startswith("python"):
        return None
    return Command(list(argv[: at + 1]), argv[at], is_module, list(argv[at + 1 :]))


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def changed(env: dict[str, str], by: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**env, **by}.items() if value is not None}


class Standby:
    """It ends by itself once this process does."""

    def __init__(
        self, argv: list[str], env: dict[str, str], ranks: list[Rank] | None, **options: Any
    ) -> None:
        """A launcher gets its `ranks`."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            told = json.dumps({"socket": theirs.fileno(), "argv": argv, "ranks": ranks, "most_imports": None})
            self.process = subprocess.Popen(
                argv, env=env | {STANDBY_VARIABLE: told}, pass_fds=[theirs.fileno()], **options
            )

    def go(self, argv: list[str], env: dict[str, str], folder: str, streams: dict[int, int]) -> bool:
        """False if it has died. It becomes that command, if need be by starting it cold."""
        order = json.dumps({"argv": argv, "env": env, "folder": folder, "streams": list(streams)}).encode()
        with self._socket, contextlib.suppress(OSError):
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGCONT)
                socket.send_fds(self._socket, [b"\n"], list(streams.values()))
                self._socket.sendall(order + b"\n")
                return True
        return False

    def close(self) -> None:
        self._socket.close()


def await_order(descriptor: int) -> dict[str, Any] | None:
    """In the standby, which then has the streams of its launch. None if there will be no launch."""
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as stream:
        _, given, _, _ = socket.recv_fds(connection, 1, 3)
        if not (line := stream.readline()).endswith(b"\n"):
            return None
    order: dict[str, Any] = json.loads(line)
    for number, source in zip(order["streams"], given):
        os.dup2(source, number)
        os.close(source)
    return order
