"""A rank's voice: lines for the log, and reports for its node's supervisor."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from .channel import STACK_SIGNAL, STATE_DIR_VARIABLE, Activity, Channel, Report, Stage

_WAIT_TO_BE_KILLED_SECONDS = 60
_BEAT_SECONDS = 0.5


class Reporter:
    def __init__(self) -> None:
        self.channel = Channel(Path(os.environ[STATE_DIR_VARIABLE]))
        self.report = Report("training")
        self._next_beat = 0.0
        self._first_on_node = os.environ.get("LOCAL_RANK", "0") in ("0", "-1")

    def say(self, message: str) -> None:
        if self._first_on_node:
            print(f"hostprep: {message}", flush=True)

    def beat(self, activity: Activity) -> None:
        """A sign of life. Cheap enough for every batch."""
        is_new = activity != self.report.activity
        self.report.activity, self.report.beats = activity, self.report.beats + 1
        if is_new or time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _BEAT_SECONDS
            self.send()

    @contextlib.contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        before = self.report.activity
        self.beat(activity)
        try:
            yield
        finally:
            self.beat(before or activity)

    def offer_stacks(self) -> None:
        """faulthandler writes them even while the interpreter is stuck in a collective."""
        path = self.channel.stack_file(os.getpid())
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            os.write(descriptor, f"rank {os.environ.get('RANK', 0)}\n".encode())
            faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)

    def send(self) -> None:
        if self._first_on_node:
            # A full system disk must not end a run whose checkpoints go elsewhere.
            with contextlib.suppress(OSError):
                self.channel.send(self.report)

    def end(self, stage: Stage) -> NoReturn:
        """Have the supervisor kill the job.

        An exception would run the script's `finally` blocks, and exit status 0 the rest of a shell script;
        either may publish a half-trained model as the result.
        """
        self.report.stage = stage
        sys.stdout.flush()
        sys.stderr.flush()
        self.send()
        time.sleep(_WAIT_TO_BE_KILLED_SECONDS)
        os._exit(128 + signal.SIGTERM)
