"""This node among the job's others: they launch together, fail together, and learn whose fault it was.

With one node every question here has its answer at once, and nothing listens.
"""

import hashlib
import math
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from hostprep.errors import HostprepError
from hostprep.node.jobs import causes
from hostprep.node.supervisor import board
from hostprep.node.supervisor.board import FRESH_SECONDS, POST_EVERY_SECONDS, Board, Notice, View
from hostprep.node.supervisor.failure import Failure
from hostprep.node.system.machine import describe
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import Phase

# For the ranks here to tell of their own errors, or to end a save that all have made.
_GRACE_SECONDS = 8
_FAREWELL_SECONDS = 5
_HAVE_LEFT = {"stopped": "is stopped", "interrupted": "has shut down", "finished": "has finished"}
_NEW_KEY = "`hostprep job restart` gives all its nodes a new one."
_OTHER_KEY = "has another key, so it belongs to another start of the job (`hostprep job restart` mends that)"


def _read_key(path: str | None) -> bytes:
    if path is None:
        return b""
    try:
        key = Path(path).read_bytes()
    except OSError as error:
        raise HostprepError(f"cannot read the job's key {path}: {error.strerror}", _NEW_KEY) from error
    if not key:
        raise HostprepError(f"the job's key {path} is empty", _NEW_KEY)
    return key


class Group:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._size = size = len(spec.hosts) if spec.peer_port else 1
        self._peers = [rank for rank in range(size) if rank != spec.rank] if size > 1 else []
        self._address = (spec.env.get("MASTER_ADDR", ""), spec.peer_port or 0)
        self._name = hashlib.sha256("\n".join([spec.name, *spec.hosts]).encode()).hexdigest()
        self._patience = spec.deadlines.get("peer") or math.inf
        self._board: Board | None = None
        self._notice = Notice(uuid.uuid4().hex)
        self._view = View([None] * size, [0.0] * size, [])
        self._no_answer = ""
        self._has_other_key = False  # than the board
        self._key: bytes | None = None
        self._launch: list[str] = []  # the tickets of the attempt that this node is in, or was last in
        self._silent_peer: int | None = None  # one that has been, since that launch
        self._troubled_since: float | None = None
        self._changed, self._has_left = threading.Event(), False

    def open(self) -> str | None:
        """Begin to post. Returns what keeps the first node from putting the board up."""
        if not self._peers:
            return None
        if self._key is None:
            # Only once: a supervisor that outlives its start must not learn the next one's key.
            self._key = _read_key(self._spec.peer_key_file)
            threading.Thread(target=self._keep_posting, args=[self._key], daemon=True).start()
        if self._spec.rank == 0 and self._board is None:
            try:
                self._board = Board(self._address, self._name, self._size, self._key)
            except OSError as error:
                return f"cannot listen for the other nodes on {self._where}: {describe(error)}"
        return None

    def post(self, **changes: Any) -> None:
        if (notice := replace(self._notice, **changes)) != self._notice:
            self._notice = notice
            self._changed.set()

    def failed_peer(self) -> Failure | None:
        failed = [(rank, notice) for rank, notice in self._notices() if notice.stage == "failed"]
        for rank, notice in sorted(failed, key=lambda found: found[1].reason.startswith("on ")):
            told = (
                notice.reason
                if notice.reason.startswith("on ")
                else f"on {self._host(rank)}, {notice.reason}"
            )
            return Failure(notice.cause, told)
        return None

    def awaited_for_launch(self) -> str | None:
        """Call it until it returns None, and then launch."""
        self.post(stage="ready")
        if self._peers and self._notice.ticket not in self._view.launch:
            return self._describe([rank for rank in self._peers if not self._is(rank, "ready")])
        self._launch, self._silent_peer, self._troubled_since = self._view.launch, None, None
        self.post(stage="launched", cause="", reason="")
        return None

    def checkpoints(self) -> dict[str, str]:
        return {self._host(rank): notice.checkpoint for rank, notice in self._notices()}

    def trouble(self, quiet_seconds: float) -> Failure | None:
        """Why the attempt here cannot go on. Steps that go on prove more than a silent board does."""
        if self._notice.stage != "launched":
            return None
        for rank in self._peers:
            if self._silence(rank) > self._patience < quiet_seconds and not self._is(rank, "done", math.inf):
                return Failure(
                    "peer", f"{self._host(rank)} has been silent for {self._patience} s (deadlines.peer)"
                )
        for rank, notice in self._notices():
            if notice.cause == "hang" and notice.ticket == self._launch[rank]:
                return Failure("hang", f"on {self._host(rank)}, {notice.reason}")
        if gone := self._gone():
            self._troubled_since = self._troubled_since or time.monotonic()
            if time.monotonic() - self._troubled_since > _GRACE_SECONDS:
                return gone
        return None

    def announce_hang(self, reason: str) -> None:
        self.post(cause="hang", reason=reason)

    def let_peers_dump_stacks(self) -> None:
        """Killing the ranks here would wake theirs from where they hang."""
        time.sleep(4 * POST_EVERY_SECONDS * bool(self._peers))

    def awaited_for_finish(self) -> str | Failure | None:
        """A job has finished once its command has ended well on every node."""
        self.post(stage="done")
        if any(self._is(rank, "finished", math.inf) for rank in self._peers):
            return None
        # One that has gone down since it was done will come back, and must not find itself alone.
        busy = [rank for rank in self._peers if not self._is(rank, "done")]
        silent = [rank for rank in busy if self._silence(rank) > FRESH_SECONDS]
        return (self._gone() or (silent and self._describe(silent)) or "") if busy else None

    def end_attempt(self, failure: Failure) -> None:
        self.post(ticket=uuid.uuid4().hex, stage="busy", cause=failure.cause, reason=failure.reason)

    def awaited_for_news(self) -> str | None:
        """Until every node has said how the attempt ended there."""
        notices = dict(self._notices())
        awaited = [
            rank
            for rank in self._peers
            if rank not in notices or (notices[rank].ticket == self._launch[rank] and not self._left(rank))
        ]
        return self._describe(awaited) if awaited else None

    def culprit(self) -> Failure | None:
        """What happened elsewhere that explains a timeout or a lost connection here."""
        for rank, notice in self._notices():
            if notice.cause not in causes.SYMPTOMS:
                return Failure(
                    notice.cause or "peer", f"on {self._host(rank)}, {notice.reason or 'it started anew'}"
                )
        if self._silent_peer is not None:
            return Failure("peer", f"{self._host(self._silent_peer)} could not be reached for a while")
        return None

    def leave(self, phase: Phase, cause: str, reason: str) -> None:
        """Stay until the others can know why."""
        self.post(stage=phase, cause=cause, reason=reason)
        began = time.monotonic()
        deadline = began + (min(self._patience, 600) if phase == "finished" else _FAREWELL_SECONDS)
        while self._key is not None and not self._all_know(began) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._has_left = True
        if self._board:
            self._board.shutdown()
            self._board.server_close()

    def _all_know(self, since: float) -> bool:
        if self._spec.rank:
            is_posted = self._view.notices[self._spec.rank] == self._notice
            return is_posted or (self._left(0) and bool(self._no_answer))
        readers = [rank for rank, _ in self._notices() if not self._left(rank)]
        return all(self._view.heard[rank] > since + POST_EVERY_SECONDS for rank in readers)

    def _keep_posting(self, key: bytes) -> None:
        while not self._has_left:
            self._changed.clear()
            try:
                self._view = board.exchange(self._address, self._name, self._spec.rank, self._notice, key)
                self._no_answer, self._has_other_key = "", False
            except OSError as error:
                self._no_answer = error.strerror or str(error) or type(error).__name__
                self._has_other_key = isinstance(error, board.WrongKeyError)
            if silent := [rank for rank in self._peers if self._silence(rank) > 2 * FRESH_SECONDS]:
                self._silent_peer = silent[0]
            self._changed.wait(POST_EVERY_SECONDS)

    def _gone(self) -> Failure | None:
        for rank, notice in self._notices():
            if not self._has_done(rank) and (notice.ticket != self._launch[rank] or self._left(rank)):
                return Failure("peer", f"on {self._host(rank)}, {notice.reason or 'it started anew'}")
        return None

    def _describe(self, awaited: list[int]) -> str:
        if self._spec.rank and self._has_other_key:
            return f"waiting for {self._host(0)}, which {_OTHER_KEY}"
        if self._spec.rank and self._silence(0) > FRESH_SECONDS and not self._left(0):
            return f"waiting for {self._host(0)}, which does not answer on {self._where} ({self._no_answer})"
        notices, told = dict(self._notices()), []
        for rank in awaited:
            if self._silence(rank) > FRESH_SECONDS and self._board and self._board.has_refused(rank):
                state = _OTHER_KEY
            elif rank in notices and notices[rank].stage in _HAVE_LEFT:
                state = _HAVE_LEFT[notices[rank].stage]
            elif rank not in notices or self._silence(rank) > FRESH_SECONDS:
                state = "is silent"
            else:
                state = f"is not ready ({notices[rank].reason or 'it is starting'})"
            told.append(f"{self._host(rank)}, which {state}")
        return f"waiting for {'; '.join(told[:4]) or 'the other nodes'}"

    def _notices(self) -> list[tuple[int, Notice]]:
        notices = self._view.notices
        return [(rank, notice) for rank in self._peers if (notice := notices[rank])]

    def _is(self, rank: int, stage: str, within: float = FRESH_SECONDS) -> bool:
        notice = self._view.notices[rank]
        return notice is not None and notice.stage == stage and self._silence(rank) <= within

    def _has_done(self, rank: int) -> bool:
        return any(self._is(rank, stage, math.inf) for stage in ("done", "finished"))

    def _left(self, rank: int) -> bool:
        return any(self._is(rank, stage, math.inf) for stage in (*_HAVE_LEFT, "failed"))

    def _silence(self, rank: int) -> float:
        return time.monotonic() - self._view.heard[rank]

    def _host(self, rank: int) -> str:
        return self._spec.hosts[rank]

    @property
    def _where(self) -> str:
        return f"{self._address[0]} port {self._address[1]}"
