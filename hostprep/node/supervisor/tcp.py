"""The rendezvous of a job's nodes over TCP. The first node serves the table of members."""

import contextlib
import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any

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
from hostprep.node.supervisor.signed import (
    TIMEOUT_SECONDS,
    Call,
    Conversation,
    Server,
    WrongKeyError,
    connected,
    read_key,
)
from hostprep.node.system.machine import describe
from hostprep.protocol.job_spec import JobSpec

# Nodes of one job may run different releases: keys on the wire stay, and a new one is optional.
VERSION = 2
_OPTIONAL_KEYS = ("offer", "copy_token", "results", "ranks")
_MEMBER_KEYS = ("ticket", "stage", "cause", "reason", "checkpoint", "origin")
_FILE_TIMEOUT_SECONDS, _VERIFYING_SECONDS = 120, 1800
_BLOCK = 2**20


class TcpBackend(Backend):
    def __init__(self, spec: JobSpec) -> None:
        self.names, self.rank, self._key_file = spec.hosts, spec.rank, spec.peer_key_file
        self._address = (spec.env.get("MASTER_ADDR", ""), spec.peer_port or 0)
        self.where = f"{self._address[0]} port {self._address[1]}"
        self._group = hashlib.sha256("\n".join([spec.name, *spec.hosts]).encode()).hexdigest()
        self._key = b""
        self._table, self._lock = MemberTable(len(spec.hosts), Clock()), threading.Lock()
        self._server: Server | None = None
        self._refused: dict[int, float] = {}  # when a rank last showed another key
        self._find: FindFile = lambda step, name: None
        self._receive: Callable[[int, str, Download], None] = lambda step, sender, download: None

    def open(self) -> str | None:
        # Only once: a supervisor that outlives its start must not learn the next one's key.
        if self._key_file and not self._key:
            self._key = read_key(self._key_file)
        if self.rank == 0 and self._server is None:
            try:
                self._server = Server(self._address, self._answer)
            except OSError as error:
                return f"cannot listen for the other nodes on {self.where}: {describe(error)}"
        return None

    def exchange(self, member: MemberState) -> View:
        with self._connected(TIMEOUT_SECONDS) as conversation:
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
    def _connected(self, timeout: float) -> Iterator[Conversation]:
        own = {"version": VERSION, "group": self._group, "rank": self.rank}
        try:
            with connected(self._address, self._key, timeout, **own) as conversation:
                yield conversation
        except WrongKeyError:
            self._refused[0] = time.monotonic()
            raise

    def has_other_key(self, rank: int) -> bool:
        """Anyone can make this true on the first node, so there it may only explain a silence."""
        return time.monotonic() - self._refused.get(rank, -math.inf) < FRESH_SECONDS

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _answer(self, call: Call) -> None:
        version, group, rank = (call.greeting[name] for name in ("version", "group", "rank"))
        if (version, group) != (VERSION, self._group) or rank not in range(len(self.names)):
            return
        conversation = call.accept(self._key)
        try:
            request = conversation.receive(b"post")
        except WrongKeyError:
            self._refused[rank] = time.monotonic()
            call.refuse()
            return
        if "file" in request or "sends" in request:
            call.connection.settimeout(_FILE_TIMEOUT_SECONDS)
            self._transfer(conversation, request, self.names[rank])
            return
        with self._lock:
            view = self._table.exchange(rank, _decoded(request))
        members = [each and _encoded(each) for each in view.members]
        conversation.send(b"view", {"notices": members, "ages": view.ages, "launch": view.launch})

    def _transfer(self, conversation: Conversation, request: dict[str, Any], peer: str) -> None:
        if "file" in request:
            return _send_file(conversation, self._find, request)
        problem = ""
        try:
            self._receive(request["sends"], peer, partial(_download, conversation, b"ask"))
        except OSError as error:
            problem = f"on {self.names[0]}, {describe(error)}"
        return conversation.send(b"ask", {"error": problem})


def _download(conversation: Conversation, role: bytes, step: int, name: str, target: Path) -> None:
    with open(target, "ab") as file:
        conversation.send(role, {"file": name, "step": step, "offset": file.tell()})
        digest = _pass_on(conversation.stream, file, conversation.receive(b"size")["size"])
        if conversation.receive(b"digest")["sha256"] != digest:
            file.truncate(0)
            raise OSError(f"{name} has arrived damaged")


def _send_file(conversation: Conversation, find: FindFile, request: dict[str, Any]) -> None:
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
