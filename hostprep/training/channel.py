"""The files through which the supervisor and the ranks on its node talk."""

import contextlib
import json
import shutil
import signal
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from .files import replace_on_any_disk

VERSION = 1
STATE_DIR_VARIABLE = "HOSTPREP_STATE_DIR"
DEVICE_VARIABLE = "HOSTPREP_DEVICE"
# Ignored by a process that has no handler for it.
STACK_SIGNAL = signal.SIGURG

# Only in "training" do the ranks heed a stop request. In "stopped" and "refused" they wait to be killed.
Stage = Literal["training", "trained", "stopped", "refused"]
# Names the deadline that holds. Evaluation, which may be as slow as loading, counts as "start".
Activity = Literal["start", "step", "save"]
# Where a process that has loaded Trainer is, seen from train().
Whereabouts = Literal["outside", "inside", "raised"]


@dataclass(frozen=True)
class Briefing:
    """From the supervisor, before each launch."""

    job: str
    output_dir: str
    every: int | Literal["auto"] | None = None  # seconds between saves
    keep: int | None = None
    copy_to: str | None = None
    diverged_after: int | None = None  # steps without a finite loss
    stop_timeout: int = 600
    copy_timeout: int | None = None
    last_checkpoint: str | None = None  # while there is one, its folder may not begin again at step 0
    folders: list[str] = field(default_factory=list)  # that it has trained in
    sound_step: int | None = None
    from_step: int | None = None
    stale: list[str] = field(default_factory=list)  # folders of later stages, which a rewind empties


@dataclass
class Report:
    """From the node's first rank."""

    stage: Stage
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    checkpoint: str | None = None  # the newest sealed one
    refusal: str = ""  # why training must not go on, and what will help
    cause: str = ""  # of the refusal
    activity: Activity | None = None
    beats: int = 0  # rises for as long as the activity gets on
    loss_step: int | None = None
    folder: str | None = None  # of the checkpoints
    waiting: str = ""  # what holds the ranks up
    rewound: list[str] = field(default_factory=list)  # folders
    sound_step: int | None = None  # of the newest checkpoint after which the loss was finite
    copied_step: int | None = None
    copy_problem: str = ""
    seconds_per_step: float | None = None
    step_seconds: float = 0  # spent in steps since the launch
    sealed_seconds: float = 0  # the part of those that a checkpoint holds


class Channel:
    def __init__(self, state_dir: Path) -> None:
        self._briefing = state_dir / "briefing.json"
        self._report = state_dir / "report.json"
        self._stop_request = state_dir / "stop-request"
        self._ranks = state_dir / "ranks"

    def open(self, briefing: Briefing) -> None:
        self.clear()
        self._ranks.mkdir(exist_ok=True)
        _write(self._briefing, briefing)

    def clear(self) -> None:
        shutil.rmtree(self._ranks, ignore_errors=True)
        self._report.unlink(missing_ok=True)
        self._stop_request.unlink(missing_ok=True)

    def briefing(self) -> Briefing:
        fields = json.loads(self._briefing.read_bytes())
        del fields["version"]
        return Briefing(**fields)

    def stack_file(self, pid: int) -> Path:
        return self._ranks / f"{pid}.stack"

    def sign_in(self, pid: int, whereabouts: Whereabouts) -> None:
        """In a file's name, which takes no room on a full disk."""
        with contextlib.suppress(OSError):
            mark = self._ranks / f"{pid}.{whereabouts}.rank"
            for earlier in self._ranks.glob(f"{pid}.*.rank"):
                earlier.rename(mark)
            mark.touch()

    def ranks(self) -> dict[int, str]:
        """Their whereabouts, by process id."""
        names = (path.name.split(".") for path in self._ranks.glob("*.*.rank"))
        return {int(pid): whereabouts for pid, whereabouts, _ in names}

    def request_stop(self) -> None:
        self._stop_request.touch()

    def stop_requested(self) -> bool:
        return self._stop_request.exists()

    def send(self, report: Report) -> None:
        _write(self._report, report)

    def receive(self) -> Report | None:
        """The latest report, unless there is none, a power cut emptied it or another release wrote it."""
        try:
            fields = json.loads(self._report.read_bytes())
            return Report(**fields) if fields.pop("version", None) == VERSION else None
        except (OSError, TypeError, ValueError):
            return None


def _write(path: Path, message: Briefing | Report) -> None:
    replace_on_any_disk(path, json.dumps({"version": VERSION, **asdict(message)}).encode(), durable=False)
