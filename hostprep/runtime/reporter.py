"""What a rank reports: lines for the log, and heartbeats for its node's supervisor."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from hostprep.errors import RefusalError
from hostprep.protocol.channel import STACK_SIGNAL, Channel
from hostprep.protocol.heartbeat import Activity, Heartbeat, RankError, RankState, TrainingPhase
from hostprep.protocol.variables import STATE_DIR_VARIABLE
from hostprep.runtime.launchers import is_a_launcher
from hostprep.runtime.standby.launch import at_launch

_WAIT_TO_BE_KILLED_SECONDS = 60
_SEND_EVERY_SECONDS = 0.5


class Reporter:
    def __init__(self) -> None:
        self.channel = Channel(Path(os.environ[STATE_DIR_VARIABLE]))
        self.heartbeat = Heartbeat(stage="training")
        self.is_first_on_node = os.environ.get("LOCAL_RANK", "0") in ("0", "-1")
        self.pid = os.getpid()
        self.has_session = False  # whose heartbeats then count, and not those of a bare optimizer
        self._last_alive = self._next_send = 0.0
        self._sent_beats = 0
        self._sending = threading.RLock()  # a script's signal handler may save
        self._warned: set[str] = set()
        self._error_times: dict[int, float] = {}  # by the exception's id

    def say(self, message: str) -> None:
        if self.is_first_on_node:
            # In one piece, or the other ranks' output could split the line.
            print(f"hostprep: {message}\n", end="", flush=True)

    def warn_once(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self.say(f"WARNING: {message}")

    def sign_in(self, state: RankState) -> None:
        at_launch(lambda: self._sign_in(state))

    def _sign_in(self, state: RankState) -> None:
        if _may_be_a_rank():
            self.channel.sign_in(os.getpid(), state)
            if state == "inside":
                self.channel.forget_error(_rank())

    def note_error(self, error: BaseException | None) -> None:
        """The log may have it mixed with other ranks' lines, in another form, or not at all."""
        if isinstance(error, Exception) and _may_be_a_rank():
            raised_at = self._error_times.setdefault(id(error), time.time())
            self.channel.note_error(
                RankError(_rank(), raised_at, self.heartbeat.step, whole_traceback(error))
            )

    def mark_alive(self, activity: Activity | None = None) -> None:
        """A sign of life, in the same activity unless one is given. Cheap enough for every batch."""
        heartbeat, now = self.heartbeat, time.monotonic()
        if heartbeat.activity == "step":
            heartbeat.step_seconds += now - self._last_alive
        elif heartbeat.activity == "save" and not heartbeat.waiting:
            heartbeat.saving_seconds += now - self._last_alive
        is_new = activity not in (None, heartbeat.activity)
        heartbeat.activity, self._last_alive = activity or heartbeat.activity, now
        heartbeat.beats += 1
        if is_new or now >= self._next_send:
            self._next_send = now + _SEND_EVERY_SECONDS
            self.send()

    @contextlib.contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        before = self.heartbeat.activity
        self.mark_alive(activity)
        try:
            yield
        finally:
            self.mark_alive(before)

    def send_unsent(self) -> None:
        """The last steps before a pause may have come too soon after a heartbeat to be told."""
        if self._sent_beats != self.heartbeat.beats:
            self.send()

    def send(self) -> None:
        self._sent_beats = self.heartbeat.beats
        if self.is_first_on_node:
            # A full system disk must not end a run whose checkpoints go elsewhere.
            with self._sending, contextlib.suppress(OSError):
                self.channel.send(self.heartbeat)

    def refuse(self, refusal: RefusalError) -> NoReturn:
        self.heartbeat.refusal, self.heartbeat.cause = str(refusal), refusal.cause
        self.end("refused")

    def end(self, stage: TrainingPhase) -> NoReturn:
        """Have the supervisor kill the job.

        An exception would run the script's `finally` blocks, and exit status 0 the rest of a shell script;
        either may publish a half-trained model as the result.
        """
        self.heartbeat.stage = stage
        sys.stdout.flush()
        sys.stderr.flush()
        self.send()
        time.sleep(_WAIT_TO_BE_KILLED_SECONDS)
        os._exit(128 + signal.SIGTERM)


@functools.cache
def this_rank() -> Reporter:
    return Reporter()


def offer_stacks(_torch: object = None) -> None:
    """faulthandler writes them even while the interpreter is stuck in a collective."""
    at_launch(_offer_stacks)


def _offer_stacks() -> None:
    if not _may_be_a_rank():
        return
    with contextlib.suppress(OSError):
        path = Channel(Path(os.environ[STATE_DIR_VARIABLE])).stack_file(os.getpid())
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
        os.write(descriptor, f"rank {_rank()}\n".encode())


def note_fatal_error(_torch: object = None) -> None:
    """Python keeps it in sys.last_value, whichever hook prints it."""

    @atexit.register
    def note() -> None:
        if (error := getattr(sys, "last_value", None)) and STATE_DIR_VARIABLE in os.environ:
            this_rank().note_error(error)


def whole_traceback(error: BaseException) -> str:
    """Also what `raise ... from None` hides, which is where datasets leaves the hub's answer."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if error.__suppress_context__ and error.__cause__ is None and (hidden := error.__context__):
        return f"{whole_traceback(hidden)}During handling of the above exception:\n{text}"
    return text


def _rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _may_be_a_rank() -> bool:
    """Launchers and data loaders' workers import torch too."""
    words = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")
    return not is_a_launcher(words) and multiprocessing.parent_process() is None
