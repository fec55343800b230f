"""The files through which the supervisor and the ranks on its node talk."""

import json
import shutil
import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from .files import replace_file

VERSION = 1
STATE_DIR_VARIABLE = "HOSTPREP_STATE_DIR"
DEVICE_VARIABLE = "HOSTPREP_DEVICE"
# Ignored by a process that has no handler for it.
STACK_SIGNAL = signal.SIGURG

# Only in "training" do the ranks heed a stop request. In "stopped" and "refused" they wait to be killed.
Stage = Literal["training", "trained", "stopped", "refused"]
# Names the deadline that holds. Evaluation, which may be as slow as loading, counts as "start".
Activity = Literal["start", "step", "save"]


@dataclass
class Report:
    stage: Stage
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    checkpoint: str | None = None  # the newest sealed one
    refusal: str = ""  # why a restart cannot help, and what will
    activity: Activity | None = None
    beats: int = 0  # rises for as long as the activity gets on


class Channel:
    def __init__(self, state_dir: Path) -> None:
        self._report = state_dir / "report.json"
        self._stop_request = state_dir / "stop-request"
        self._stacks = state_dir / "stacks"

    def stack_file(self, pid: int) -> Path:
        return self._stacks / str(pid)

    def clear(self) -> None:
        shutil.rmtree(self._stacks, ignore_errors=True)
        self._report.unlink(missing_ok=True)
        self._stop_request.unlink(missing_ok=True)

    def request_stop(self) -> None:
        self._stop_request.touch()

    def stop_requested(self) -> bool:
        return self._stop_request.exists()

    def send(self, report: Report) -> None:
        text = json.dumps({"version": VERSION, **asdict(report)})
        replace_file(self._report, text.encode(), durable=False)

    def receive(self) -> Report | None:
        """The latest report, unless there is none, a power cut emptied it or another release wrote it."""
        try:
            fields = json.loads(self._report.read_bytes())
        except (OSError, ValueError):
            return None
        return Report(**fields) if fields.pop("version", None) == VERSION else None
