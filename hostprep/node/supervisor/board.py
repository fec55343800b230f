"""The notice board of a job on several nodes. The first node keeps it, and each posts and reads it often.

An exchange is one connection, so a cut link leaves nothing to mend. Each side first sends a random number.
The post and the answer are then signed over both with the key of the job's start, so that neither can be
forged, or replayed from another connection.
"""

import contextlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
import time
from dataclasses import asdict, dataclass
from io import BufferedIOBase
from typing import Any, Literal

from hostprep.protocol.job_state import Phase

VERSION = 2
POST_EVERY_SECONDS = 0.5
FRESH_SECONDS = 5
_TIMEOUT_SECONDS = 3
_LONGEST_GREETING = 1024
_LONGEST_LINE = 4 * 2**20
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)

# busy: between attempts, and not ready.  done: its command has ended well.  A phase: its supervisor has left.
Stage = Literal["busy", "ready", "launched", "done"] | Phase


@dataclass(frozen=True)
class Notice:
    ticket: str  # another after each attempt
    stage: Stage = "busy"
    cause: str = ""  # of its last attempt's end
    reason: str = ""
    checkpoint: str = ""


@dataclass(frozen=True)
class View:
    notices: list[Notice | None]
    heard: list[float]  # when each was posted, by this node's monotonic clock
    launch: list[str]  # the tickets of the last time that all were ready


class WrongKeyError(OSError):
    """The other side does not sign with this node's key."""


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


class Board(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False
    request_queue_size = 256

    def __init__(self, address: tuple[str, int], group: str, size: int, key: bytes) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, socketserver.BaseRequestHandler)
        self._group = group
        self._key = key
        self._refused: dict[int, float] = {}  # when a post in a rank's name last had another key
        self._notices: list[Notice | None] = [None] * size
        self._heard = [0.0] * size
        self._launch: list[str] = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Whatever else knocks, such as a port scanner or another job, gets no answer.
        with contextlib.suppress(OSError, *_MALFORMED), request.makefile("rwb") as stream:
            request.settimeout(_TIMEOUT_SECONDS)
            greeting = _read(stream, _LONGEST_GREETING)
            version, group, rank = (json.loads(greeting)[name] for name in ("version", "group", "rank"))
            if (version, group) != (VERSION, self._group) or rank not in range(len(self._notices)):
                return
            challenge = _line(nonce=secrets.token_hex(16))
            _write(stream, challenge)
            conversation = _Conversation(stream, self._key, greeting + b"\n" + challenge)
            try:
                notice = _notice(conversation.receive(b"post"))
            except WrongKeyError:
                self._refused[rank] = time.monotonic()
                _write(stream, b"refused")
            else:
                conversation.send(b"view", self._post(rank, notice))

    def has_refused(self, rank: int) -> bool:
        """Anyone can make this true, so it may only explain a silence."""
        return rank in self._refused and time.monotonic() - self._refused[rank] < FRESH_SECONDS

    def _post(self, rank: int, notice: Notice) -> dict[str, Any]:
        with self._lock:
            now = time.monotonic()
            self._notices[rank], self._heard[rank] = notice, now
            ready = [notice.ticket for notice in self._notices if notice and notice.stage == "ready"]
            are_all_ready = len(ready) == len(self._notices) and now - min(self._heard) < FRESH_SECONDS
            # A node may have failed already while another has yet to hear of that launch.
            if are_all_ready and set(ready).isdisjoint(self._launch):
                self._launch = ready
            notices = [notice and asdict(notice) for notice in self._notices]
            return {"notices": notices, "ages": [now - at for at in self._heard], "launch": self._launch}


def exchange(address: tuple[str, int], group: str, rank: int, notice: Notice, key: bytes) -> View:
    """Raises OSError if the board does not answer."""
    with (
        socket.create_connection(address, _TIMEOUT_SECONDS) as connection,
        connection.makefile("rwb") as stream,
    ):
        try:
            greeting = _line(version=VERSION, group=group, rank=rank, nonce=secrets.token_hex(16))
            _write(stream, greeting)
            challenge = _read(stream, _LONGEST_GREETING)
            if "nonce" not in json.loads(challenge):
                raise ValueError("no board")
            conversation = _Conversation(stream, key, greeting + b"\n" + challenge)
            conversation.send(b"post", asdict(notice))
            reply, now = conversation.receive(b"view"), time.monotonic()
            notices = [fields and _notice(fields) for fields in reply["notices"]]
            return View(notices, [now - age for age in reply["ages"]], reply["launch"])
        except _MALFORMED as error:
            raise OSError("what answers there is not this job with these nodes") from error


def _notice(fields: dict[str, Any]) -> Notice:
    known: Any = {name: str(value) for name, value in fields.items() if name in Notice.__dataclass_fields__}
    return Notice(**known)


def _line(**fields: object) -> bytes:
    return json.dumps(fields).encode()


def _write(stream: BufferedIOBase, line: bytes) -> None:
    stream.write(line + b"\n")
    stream.flush()


def _read(stream: BufferedIOBase, limit: int) -> bytes:
    line = stream.readline(limit)
    if not line.endswith(b"\n"):
        raise ValueError("the line is cut off")
    return line[:-1]
