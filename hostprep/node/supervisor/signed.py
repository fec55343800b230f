"""Connections between a job's supervisors.

An exchange is one connection, so a cut link leaves nothing to repair. Each side first sends a random number.
The request and the answer are then signed over both with the key of the job's start, so that neither can be
forged, or replayed from another connection.
"""

import contextlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from hostprep.errors import HostprepError

TIMEOUT_SECONDS = 3
_LONGEST_GREETING = 1024
_LONGEST_LINE = 4 * 2**20
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_NEW_KEY = "`hostprep job restart` gives all its nodes a new one."


class WrongKeyError(OSError):
    """The other side does not sign with this node's key."""


def read_key(path: str) -> bytes:
    try:
        key = Path(path).read_bytes()
    except OSError as error:
        raise HostprepError(f"cannot read the job's key {path}: {error.strerror}", _NEW_KEY) from error
    if not key:
        raise HostprepError(f"the job's key {path} is empty", _NEW_KEY)
    return key


@dataclass(frozen=True)
class Conversation:
    stream: BufferedIOBase
    key: bytes
    opening: bytes  # both sides' first lines

    def send(self, role: bytes, message: dict[str, Any]) -> None:
        body = json.dumps(message).encode()
        _write(self.stream, self._signature(role, body) + b" " + body)

    def receive(self, role: bytes) -> Any:
        signature, _, body = _read(self.stream, _LONGEST_LINE).partition(b" ")
        if not hmac.compare_digest(signature, self._signature(role, body)):
            raise WrongKeyError
        return json.loads(body)

    def _signature(self, role: bytes, body: bytes) -> bytes:
        return hmac.new(self.key, b"\n".join([self.opening, role, body]), "sha256").hexdigest().encode()


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False
    request_queue_size = 256

    def __init__(self, address: tuple[str, int], answer: Callable[["Call"], None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, socketserver.BaseRequestHandler)
        self._answer = answer
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Whatever else knocks, such as a port scanner or another job, gets no answer.
        with contextlib.suppress(OSError, *_MALFORMED), request.makefile("rwb") as stream:
            request.settimeout(TIMEOUT_SECONDS)
            self._answer(Call(request, stream))

    def close(self) -> None:
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def connected(address: tuple[str, int], key: bytes, timeout: float, **own: object) -> Iterator[Conversation]:
    """`own` tells the other side who calls."""
    try:
        connection = socket.create_connection(address, timeout)
        with connection, connection.makefile("rwb") as stream:
            greeting = _greet(stream, **own)
            challenge = _read(stream, _LONGEST_GREETING)
            if "nonce" not in json.loads(challenge):
                raise ValueError("no supervisor")
            yield Conversation(stream, key, greeting + b"\n" + challenge)
    except _MALFORMED as error:
        raise OSError("what answers there is not this job with these nodes") from error


class Call:
    """A connection that has come in. Nothing in its `greeting` is signed before the first message."""

    def __init__(self, connection: socket.socket, stream: BufferedIOBase) -> None:
        self.connection, self._stream = connection, stream
        self._line = _read(stream, _LONGEST_GREETING)
        self.greeting = json.loads(self._line)

    def accept(self, key: bytes) -> Conversation:
        return Conversation(self._stream, key, self._line + b"\n" + _greet(self._stream))

    def refuse(self) -> None:
        _write(self._stream, b"refused")


def _greet(stream: BufferedIOBase, **fields: object) -> bytes:
    line = json.dumps({**fields, "nonce": secrets.token_hex(16)}).encode()
    _write(stream, line)
    return line


def _write(stream: BufferedIOBase, line: bytes) -> None:
    stream.write(line + b"\n")
    stream.flush()


def _read(stream: BufferedIOBase, limit: int) -> bytes:
    line = stream.readline(limit)
    if not line.endswith(b"\n"):
        raise ValueError("the line is cut off")
    return line[:-1]
