"""How a job's members launch together, fail together, and learn whose fault it was."""

import math
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from hostprep.node.jobs.causes.names import SYMPTOMS
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import NO_FAILURE, Failure, blame
from hostprep.protocol.job_state import ENDED, End, MemberStage

# A peer has its own folders, state and retries. Where all members share them, as on Ray, rank 0 is
# the controller, which prepares the folders, keeps the state and pays for every failure.
Role = Literal["peer", "controller", "follower"]

# Each takes a checkpoint's step, and the name of a file in it. A download appends what the path lacks.
FindFile = Callable[[int, str], Path | None]
Download = Callable[[int, str, Path], None]

FRESH_SECONDS = 5
_EXCHANGE_SECONDS = 0.5
# For the ranks here to tell of their own errors, or to end a save that all have made.
_GRACE_SECONDS = 8
_FAREWELL_SECONDS = 5
_HAVE_LEFT = {"stopped": "is stopped", "interrupted": "has shut down", "finished": "has finished"}
_NO_FILES = "the members of this job send each other no files"
_OTHER_KEY = "has another key, so it belongs to another start of the job (`hostprep job restart` fixes that)"


@dataclass(frozen=True)
class MemberState:
    attempt_id: str  # another after each attempt
    stage: MemberStage = "busy"
    failure: Failure = NO_FAILURE  # how its last attempt ended, or what keeps it busy
    checkpoint: str = ""
    offer: str = ""  # of a script's own checkpoints
    copy_token: str = ""  # which the first member has left in `copy_to`
    results: str = ""  # of a job with a copy: "none" yet, "owed" or "copied"
    ranks: str = ""  # what its ranks are doing


@dataclass(frozen=True)
class View:
    members: list[MemberState | None]
    ages: list[float]  # since each was heard from
    launch: list[str]  # the attempt ids of the last time that all were ready
    ended: list[int] = field(default_factory=list)  # the ranks that have left that attempt, earliest first
    received: float = 0  # by the reader's clock


class MemberTable:
    """Held in one place for all. It decides nothing but when they launch."""

    def __init__(self, size: int, clock: Clock) -> None:
        self._clock = clock
        self._members: list[MemberState | None] = [None] * size
        self._heard = [0.0] * size
        self._launch: list[str] = []
        self._ended: list[int] = []

    def exchange(self, rank: int, member: MemberState) -> View:
        now = self._clock.monotonic()
        self._members[rank], self._heard[rank] = member, now
        ready = [each.attempt_id for each in self._members if each and each.stage == "ready"]
        are_all_ready = len(ready) == len(self._members) and now - min(self._heard) < FRESH_SECONDS
        # A member may have failed already while another has yet to hear of that launch.
        if are_all_ready and set(ready).isdisjoint(self._launch):
            self._launch, self._ended = ready, []
        if member.attempt_id not in self._launch and rank not in self._ended:
            self._ended = [*self._ended, rank]
        members = list(self._members)
        if rank:  # the members' output is large, and only a controller needs it
            members = [it and replace(it, failure=replace(it.failure, last_output=[])) for it in members]
        return View(members, [now - at for at in self._heard], self._launch, self._ended)


class Backend(ABC):
    """One member's way to the table."""

    names: Sequence[str] = ()  # of the members, by rank
    rank = 0
    role: Role = "peer"
    where = "the coordinator"
    is_job_stopping = False  # which a follower learns in no other way

    @abstractmethod
    def exchange(self, member: MemberState) -> View:
        """Raises OSError if the table does not answer."""

    def open(self) -> str | None:
        """Returns what keeps this member from serving the table."""
        return None

    def serve_files(self, find: FindFile, receive: Callable[[int, str, Download], None]) -> None:
        """`receive` takes the step that another member sends to the first, and that member's name."""
        return

    def download(self, step: int, name: str, target: Path) -> None:
        """From the first member."""
        raise OSError(_NO_FILES)

    def send_to_first(self, step: int) -> None:
        raise OSError(_NO_FILES)

    def has_other_key(self, rank: int) -> bool:
        return False

    def close(self) -> None:
        return None


class OneNodeBackend(Backend):
    """A job on one node has no members to hear from."""

    def exchange(self, member: MemberState) -> View:
        return View([], [], [])


class Rendezvous:
    """As one member takes part in it."""

    def __init__(self, backend: Backend, deadlines: Mapping[str, int | None], clock: Clock) -> None:
        self._backend, self._clock = backend, clock
        self._names, self._rank, self._role = backend.names, backend.rank, backend.role
        self._peers = [rank for rank in range(len(self._names)) if rank != self._rank]
        # Ray itself notices a lost worker, and replaces the whole group.
        self._patience = (deadlines.get("peer") if self._role == "peer" else None) or math.inf
        self._longest_alone = deadlines.get("start") or math.inf
        self._own = MemberState(uuid.uuid4().hex)
        self._view = View([None] * len(self._names), [0.0] * len(self._names), [])
        self._no_answer = ""
        self._launch: list[str] = []  # the ids of the attempt that this member is in, or was last in
        self._silent_peer: int | None = None  # one that has been, since that launch
        self._since: dict[str, float] = {}  # when a condition was first seen in that launch
        self._changed = threading.Event()
        self._is_open = False
        # Asked at each exchange, since the thread that publishes may be blocked on that volume.
        self.outage: Callable[[], Failure | None] = lambda: None

    def open(self) -> str | None:
        """Begin to exchange states. Returns what keeps this member from serving the others."""
        problem = self._backend.open()
        if self._names and not self._is_open:
            self._is_open = True
            self._clock.repeat(self._exchange, _EXCHANGE_SECONDS, self._changed)
        return problem

    def publish(self, **changes: Any) -> None:
        if (member := replace(self._own, **changes)) != self._own:
            self._own = member
            self._changed.set()

    def publish_busy(self, reason: str) -> None:
        self.publish(failure=Failure(self._own.failure.cause, reason))

    def ending(self) -> tuple[End, Failure] | None:
        """What ends the job for all: any member's failure for good, or whatever ends the controller."""
        members = self.peers()
        if failed := {rank: member.failure for rank, member in members.items() if member.stage == "failed"}:
            return "failed", self._failure_of(blame(failed))
        if self._role == "follower" and self._left(0):
            return cast(End, members[0].stage), members[0].failure
        return None

    def awaited_for_controller(self, even_as_peer: bool = False) -> str | None:
        first = self.peers().get(0)
        is_ready = first and first.stage == "ready" and first.attempt_id not in self._launch
        return (
            None
            if is_ready or not (self._role == "follower" or (even_as_peer and self._rank))
            else self.describe([0])
        )

    def awaited_for_launch(self) -> str | None:
        """Call it until it returns None, and then launch."""
        self.publish(stage="ready")
        if self._names and self._own.attempt_id not in self._view.launch:
            return self.describe([rank for rank in self._peers if not self._is(rank, "ready")])
        self._launch, self._silent_peer, self._since = self._view.launch, None, {}
        self.publish(stage="launched", failure=NO_FAILURE)
        return None

    def unheard(self) -> list[str]:
        heard = [rank for rank in self.peers() if self._silence(rank) <= FRESH_SECONDS]
        return [self._names[rank] for rank in self._peers if rank not in heard]

    def awaited_for_contact(self) -> str | None:
        unheard = [] if self.open() else self.unheard()
        return self.describe(list(map(self._names.index, unheard))) if unheard else None

    def missing(self) -> list[str]:
        """Without the first member, nothing is known of the others."""
        unheard = self.unheard()
        return unheard[:1] if self._names[:1] == unheard[:1] else unheard

    def checkpoints(self) -> dict[str, str]:
        return {self._names[rank]: member.checkpoint for rank, member in self.peers().items()}

    def first_checkpoint(self) -> str:
        """As the first member has last told of it in this launch."""
        first = self.peers().get(0)
        return first.checkpoint if first and first.attempt_id in self._launch else ""

    def ranks_elsewhere(self) -> list[str]:
        """From the members that are in this launch, and have just been heard."""
        members = {rank: each for rank, each in self.peers().items() if each.attempt_id in self._launch}
        return [each.ranks for rank, each in members.items() if self._is(rank, "launched")]

    def first_offer(self) -> str | None:
        """None on the first member itself."""
        return self.peers()[0].offer if self._rank else None

    def offers(self) -> dict[str, str]:
        """In rank order."""
        members = self.peers() | {self._rank: self._own}
        return {self._names[rank] if self._names else "": members[rank].offer for rank in sorted(members)}

    def interruption(self, quiet_seconds: float, is_stopping: bool) -> Failure | None:
        """Why the attempt here cannot go on. Steps that go on prove more than a peer's silence does."""
        if self._own.stage != "launched":
            return None
        for rank in self._peers:
            if min(self._silence(rank), quiet_seconds) > self._patience and self._stage(rank) != "done":
                reason = f"{self._names[rank]} has been silent for {self._patience} s (deadlines.peer)"
                return Failure("peer", reason)
        for rank, member in self.peers().items():
            # One that is only ready still tells of the attempt before.
            is_in_attempt = member.stage == "launched" and member.attempt_id == self._launch[rank]
            if member.failure.cause == "hang" and is_in_attempt:
                return self._failure_of(rank)
        if gone := self._gone():
            # Members that share a state are stopped together, and each has all of stop_timeout.
            is_spared = is_stopping and self._role != "peer"
            return gone if self._lasted("gone") > _GRACE_SECONDS and not is_spared else None
        # Most followers have no heartbeat, so nothing else would end one that outlives rank 0.
        is_alone = self._role == "follower" and self._stage(0) == "done"
        if is_alone and self._backend.is_job_stopping:
            is_late = self._lasted("stop") > _GRACE_SECONDS and not is_stopping
            return Failure("peer", "rank 0 has ended") if is_late else None
        if is_alone and self._lasted("alone") > self._longest_alone:
            reason = f"it hung for {self._longest_alone} s after rank 0 had ended (deadlines.start)"
            return Failure("hang", reason)
        return None

    def outage_elsewhere(self) -> Failure | None:
        """A member of this attempt waits for a volume, and so the ranks here wait for that member's."""
        for rank, member in self.peers().items() if self._own.stage == "launched" else ():
            is_waiting = self._is(rank, "launched") and member.failure.cause == "volume"
            if is_waiting and member.attempt_id in self._launch:
                return Failure("peer", f"waiting for {self._names[rank]}, where {member.failure.reason}")
        return None

    def let_peers_dump_stacks(self) -> None:
        """Killing the ranks here would wake theirs from where they hang."""
        if self._peers:
            self._clock.sleep(4 * _EXCHANGE_SECONDS)

    def awaited_for_finish(self) -> str | Failure | None:
        """A job has finished once its command has ended well on every member."""
        self.publish(stage="done")
        # One that has gone down since it was done will come back, and must not find itself alone.
        busy = [rank for rank in self._peers if not self._is(rank, "done")]
        if not busy or "finished" in map(self._stage, self._peers):
            return None
        silent = [rank for rank in busy if self._silence(rank) > FRESH_SECONDS]
        return self._gone() or (self.describe(silent) if silent else "")

    def has_running_peers(self) -> bool:
        return not all(self._stage(rank) == "done" or self._has_moved_on(rank) for rank in self._peers)

    def end_attempt(self, failure: Failure) -> None:
        self.publish(attempt_id=uuid.uuid4().hex, stage="busy", failure=failure)

    def awaited_for_failures(self) -> str | None:
        """Until every member has said how the attempt ended there."""
        awaited = [rank for rank in self._peers if not self._has_moved_on(rank)]
        return self.describe(awaited) if awaited else None

    def culprit(self) -> Failure | None:
        """What happened elsewhere that explains how the attempt ended here."""
        members = {self._rank: self._own} | self.peers()
        failures = {rank: members[rank].failure for rank in (*self._view.ended, *members)}
        rank = blame(failures)
        # Peers that all saw only symptoms each pay for their own.
        if rank != self._rank and (failures[rank].cause not in SYMPTOMS or self._role == "controller"):
            return self._failure_of(rank)
        if self._silent_peer is not None and self._role == "peer":
            return Failure("peer", f"{self._names[self._silent_peer]} could not be reached for a while")
        return None

    def leave(self, phase: End, why: Failure) -> None:
        """Stay until the others can know why."""
        self.publish(stage=phase, failure=why)
        began = self._clock.monotonic()
        deadline = began + (min(self._patience, 600) if phase == "finished" else _FAREWELL_SECONDS)
        while self._is_open and not self._all_know(began) and self._clock.monotonic() < deadline:
            self._clock.sleep(0.05)
        self._is_open = False
        self._backend.close()

    def _all_know(self, since: float) -> bool:
        if self._rank:
            return self._stage(self._rank) == self._own.stage or (self._left(0) and bool(self._no_answer))
        readers = [rank for rank in self.peers() if not self._left(rank)]
        ago = self._clock.monotonic() - since - _EXCHANGE_SECONDS
        return all(self._silence(rank) < ago for rank in readers)

    def _exchange(self) -> bool:
        try:
            own, outage = self._own, self.outage()
            has_left = own.stage in ENDED
            view = self._backend.exchange(replace(own, failure=outage) if outage and not has_left else own)
            self._view, self._no_answer = replace(view, received=self._clock.monotonic()), ""
        except OSError as error:
            self._no_answer = error.strerror or str(error) or type(error).__name__
        if silent := [rank for rank in self._peers if self._silence(rank) > 2 * FRESH_SECONDS]:
            self._silent_peer = silent[0]
        return self._is_open

    def _gone(self) -> Failure | None:
        for rank in self._peers:
            if self._stage(rank) not in ("done", "finished") and self._has_moved_on(rank):
                return replace(self._failure_of(rank), cause="peer", remedy="")
        return None

    def _failure_of(self, rank: int) -> Failure:
        told, name = self.peers()[rank].failure, self._names[rank]
        if told.origin:
            return told
        reason = f"on {name}, {told.reason or 'it started anew'}"
        return replace(told, cause=told.cause or "peer", reason=reason, origin=name)

    def describe(self, awaited: list[int]) -> str:
        backend, members, first, told = self._backend, self.peers(), self._names[0], []
        if self._rank and backend.has_other_key(0):
            return f"waiting for {first}, which {_OTHER_KEY}"
        if self._rank and self._silence(0) > FRESH_SECONDS and not self._left(0):
            return f"waiting for {first}, which does not answer on {backend.where} ({self._no_answer})"
        # Without the first member, nothing is known of the others.
        for rank in [0] if self._rank and self._left(0) else awaited[:4]:
            if self._silence(rank) > FRESH_SECONDS and backend.has_other_key(rank):
                state = _OTHER_KEY
            elif rank in members and members[rank].stage in _HAVE_LEFT:
                state = _HAVE_LEFT[members[rank].stage]
            elif rank not in members or self._silence(rank) > FRESH_SECONDS:
                state = "is silent"
            else:
                state = f"is not ready ({members[rank].failure.reason or 'it is starting'})"
            told.append(f"{self._names[rank]}, which {state}")
        return f"waiting for {'; '.join(told) or 'the other nodes'}"

    def peers(self) -> dict[int, MemberState]:
        members = self._view.members
        return {rank: member for rank in self._peers if (member := members[rank])}

    def _stage(self, rank: int) -> str | None:
        return member.stage if (member := self._view.members[rank]) else None

    def _is(self, rank: int, stage: str) -> bool:
        return self._stage(rank) == stage and self._silence(rank) <= FRESH_SECONDS

    def _left(self, rank: int) -> bool:
        return self._stage(rank) in ENDED

    def _has_moved_on(self, rank: int) -> bool:
        member = self._view.members[rank]
        return member is not None and (member.attempt_id != self._launch[rank] or member.stage in ENDED)

    def _silence(self, rank: int) -> float:
        view = self._view
        return self._clock.monotonic() - view.received + view.ages[rank]

    def _lasted(self, condition: str) -> float:
        now = self._clock.monotonic()
        return now - self._since.setdefault(condition, now)
