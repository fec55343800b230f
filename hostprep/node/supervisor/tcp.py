"""The rendezvous of a job's nodes over TCP. The first node serves the table of members.

An exchange is one connection, so a cut link leaves nothing to repair. Each side first sends a random number.
The request and the answer are then signed over both with the key of the job's start, so that neither can be
forged, or replayed from another connection.
"""

import contextlib
import hashlib
import hmac
import json
import math
import os
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from hostprep.errors import HostprepError
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.rendezvous import (
    FRESH_SECONDS,
    Backend,
    Download,
    FindFile,
    MemberState,
    MemberTable,
    View,
)
from hostprep.node.system.machine import describe
from hostprep.protocol.job_spec import JobSpec

# Nodes of one job may run different releases: keys on the wire stay, and a new one is optional.
VERSION = 2
_OPTIONAL_KEYS = ("offer", "copy_token", "results", "ranks")
_MEMBER_KEYS = ("ticket", "stage", "cause", "reason", "checkpoint", "origin")
_TIMEOUT_SECONDS = 3
_FILE_TIMEOUT_SECONDS, _VERIFYING_SECONDS = 120, 1800
_BLOCK = 2**20
_LONGEST_GREETING = 1024
_LONGEST_LINE = 4 * 2**20
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_NEW_KEY = "`hostprep job restart` gives all its nodes a new one."


class WrongKeyError(OSError):
    """The other side does not sign with this node's key."""


class TcpBackend(Backend):
    def __init__(self, spec: JobSpec) -> None:
        self.names, self.rank, self._key_file = spec.hosts, spec.rank, spec.peer_key_file
        self._address = (spec.env.get("MASTER_ADDR", ""), spec.peer_port or 0)
        self.where = f"{self._address[0]} port {self._address[1]}"
        self._group = hashlib.sha256("\n".join([spec.name, *spec.hosts]).encode()).hexdigest()
        self._key = b""
        self._table, self._lock = MemberTable(len(spec.hosts), Clock()), threading.Lock()
        self._server: _Server | None = None
        self._refused: dict[int, float] = {}  # when a rank last showed another key
        self._find: FindFile = lambda step, name: None
        self._receive: Callable[[int, str, Download], None] = lambda step, sender, download: None

    def open(self) -> str | None:
        # Only once: a supervisor that outlives its start must not learn the next one's key.
        if self._key_file and not self._key:
            self._key = _read_key(self._key_file)
        if self.rank == 0 and self._server is None:
            try:
                self._server = _Server(self._address, self._answer)
            except OSError as error:
                return f"cannot listen for the other nodes on {self.where}: {describe(error)}"
        return None

    def exchange(self, member: MemberState) -> View:
        with self._connected(_TIMEOUT_SECONDS) as conversation:
            conversation.send(b"post", _encoded(member))
            reply = conversation.receive(b"view")
            members = [fields and _decoded(fields) for fields in reply["notices"]]
            return View(members, list(map(float, reply["ages"])), reply["launch"])

    def serve_files(self, find: FindFile, receive: Callable[[int, str, Download], None]) -> None:
        self._find, self._receive = find, receive

    def download(self, step: int, name: str, target: Path) -> None:
        with self._connected(_FILE_TIMEOUT_SECONDS) as conversation:
            _download(conversation, b"post", step, name, target)

    def send_to_first(self, step: int) -> None:
        """The first node asks for each file on this connection, since no other node listens."""
        with self._connected(_VERIFYING_SECONDS) as conversation:
            conversation.send(b"post", {"sends": step})
            while "file" in (request := conversation.receive(b"ask")):
                _send_file(conversation, self._find, request)
            if request["error"]:
                raise OSError(request["error"])

    @contextlib.contextmanager
    def _connected(self, timeout: float) -> Iterator["_Conversation"]:
        try:
            connection = socket.create_connection(self._address, timeout)
            with connection, connection.makefile("rwb") as stream:
                greeting = _greet(stream, version=VERSION, group=self._group, rank=self.rank)
                challenge = _read(stream, _LONGEST_GREETING)
                if "nonce" not in json.loads(challenge):
                    raise ValueError("no rendezvous")
                yield _Conversation(stream, self._key, greeting + b"\n" + challenge)
        except WrongKeyError:
            self._refused[0] = time.monotonic()
            raise
        except _MALFORMED as error:
            raise OSError("what answers there is not this job with these nodes") from error

    def has_other_key(self, rank: int) -> bool:
        """Anyone can make this true on the first node, so there it may only explain a silence."""
        return time.monotonic() - self._refused.get(rank, -math.inf) < FRESH_SECONDS

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _answer(self, connection: socket.socket, stream: BufferedIOBase) -> None:
        greeting = _read(stream, _LONGEST_GREETING)
        version, group, rank = (json.loads(greeting)[name] for name in ("version", "group", "rank"))
        if (version, group) != (VERSION, self._group) or rank not in range(len(self.names)):
            return
        conversation = _Conversation(stream, self._key, greeting + b"\n" + _greet(stream))
        try:
            request = conversation.receive(b"post")
        except WrongKeyError:
            self._refused[rank] = time.monotonic()
            _write(stream, b"refused")
            return
        if "file" in request or "sends" in request:
            connection.settimeout(_FILE_TIMEOUT_SECONDS)
            self._transfer(conversation, request, self.names[rank])
            return
        with self._lock:
            view = self._table.exchange(rank, _decoded(request))
        members = [each and _encoded(each) for each in view.members]
        conversation.send(b"view", {"notices": members, "ages": view.ages, "launch": view.launch})

    def _transfer(self, conversation: "_Conversation", request: dict[str, Any], peer: str) -> None:
        if "file" in request:
            return _send_file(conversation, self._find, request)
        problem = ""
        try:
            self._receive(request["sends"], peer, partial(_download, conversation, b"ask"))
        except OSError as error:
            problem = f"on {self.names[0]}, {describe(error)}"
        return conversation.send(b"ask", {"error": problem})


def _read_key(path: str) -> bytes:
    try:
        key = Path(path).read_bytes()
    except OSError as error:
        raise HostprepError(f"cannot read the job's key {path}: {error.strerror}", _NEW_KEY) from error
    if not key:
        raise HostprepError(f"the job's key {path} is empty", _NEW_KEY)
    return key


@dataclass(frozen=True)
class _Conversation:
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


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False
    request_queue_size = 256

    def __init__(
        self, address: tuple[str, int], answer: Callable[[socket.socket, BufferedIOBase], None]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, socketserver.BaseRequestHandler)
        self._answer = answer
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Whatever else knocks, such as a port scanner or another job, gets no answer.
        with contextlib.suppress(OSError, *_MALFORMED), request.makefile("rwb") as stream:
            request.settimeout(_TIMEOUT_SECONDS)
            self._answer(request, stream)


def _download(conversation: _Conversation, role: bytes, step: int, name: str, target: Path) -> None:
    with open(target, "ab") as file:
        conversation.send(role, {"file": name, "step": step, "offset": file.tell()})
        digest = _pass_on(conversation.stream, file, conversation.receive(b"size")["size"])
        if conversation.receive(b"digest")["sha256"] != digest:
            file.truncate(0)
            raise OSError(f"{name} has arrived damaged")


def _send_file(conversation: _Conversation, find: FindFile, request: dict[str, Any]) -> None:
    """One that is not there arrives empty."""
    path, offset = find(request["step"], request["file"]), request["offset"]
    with open(path if path and path.is_file() else os.devnull, "rb") as file:
        size = max(os.fstat(file.fileno()).st_size - offset, 0)
        file.seek(offset)
        conversation.send(b"size", {"size": size})
        conversation.send(b"digest", {"sha256": _pass_on(file, conversation.stream, size)})


def _pass_on(source: BufferedIOBase, target: BufferedIOBase, size: int) -> str:
    digest = hashlib.sha256()
    while size:
        if not (block := source.read(min(size, _BLOCK))):
            raise OSError("the file is cut off")
        digest.update(block)
        size -= target.write(block)
    return digest.hexdigest()


def _encoded(member: MemberState) -> dict[str, str]:
    failure = member.failure
    values = member.attempt_id, member.stage, failure.cause, failure.reason, member.checkpoint, failure.origin
    optional = {name: value for name in _OPTIONAL_KEYS if (value := getattr(member, name))}
    return dict(zip(_MEMBER_KEYS, values, strict=True)) | optional


def _decoded(fields: dict[str, Any]) -> MemberState:
    cause, reason, checkpoint, origin = (str(fields.get(name, "")) for name in _MEMBER_KEYS[2:])
    failure = Failure(cause, reason, origin=origin)
    optional = {name: str(fields.get(name, "")) for name in _OPTIONAL_KEYS}
    return MemberState(str(fields["ticket"]), fields["stage"], failure, checkpoint, **optional)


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
