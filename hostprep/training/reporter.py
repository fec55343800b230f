"""A rank's voice: lines for the log, and reports for its node's supervisor."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from .channel import STATE_DIR_VARIABLE, Channel, Report, Stage

_WAIT_TO_BE_KILLED_SECONDS = 60


class Reporter:
    def __init__(self) -> None:
        self.channel = Channel(Path(os.environ[STATE_DIR_VARIABLE]))
        self.report = Report("training")
        self._first_on_node = os.environ.get("LOCAL_RANK", "0") in ("0", "-1")

    def say(self, message: str) -> None:
        if self._first_on_node:
            print(f"hostprep: {message}", flush=True)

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
