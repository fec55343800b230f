"""The files through which the supervisor and the ranks on its node talk."""

import contextlib
import json
import os
import shutil
import signal
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from .files import replace_on_any_disk
from .observers import SAVED_FILE, SIGTERM_FILE

T = TypeVar("T")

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


class StageState(TypedDict):
    record: dict[str, Any] | None
    is_sealed: bool  # it has had a checkpoint, so an empty folder is no fresh start
    has_ended: bool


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
    sound_step: int | None = None
    from_step: int | None = None
    stale: list[str] = field(default_factory=list)  # later stages, which a rewind empties
    workdir: str = "."
    command: list[str] = field(default_factory=list)
    start_id: str = ""
    run_ids: list[str] = field(default_factory=list)  # its own, and those of runs that it has taken over
    accepts_changes: bool = False
    is_new_run: bool = False  # it began with --from-step 0
    asks_new_run: bool = False  # and this is that start
    stages: dict[str, StageState] = field(default_factory=dict)  # of the run, in order
    last_stage: str | None = None  # the one that `from_step` is a step of
    has_finished: bool = False
    has_links: bool = False  # the supervisor can put back checkpoints that the script has deleted


@dataclass
class StageLog:
    """One train() call of this launch. Unlike the report, it outlasts the process that made the call."""

    key: str
    folder: str
    number: int
    run_ids: list[str]
    record: dict[str, Any]
    saves: bool  # without being asked to stop
    is_sealed: bool = False
    has_trained: bool = False
    has_ended: bool = False
    trained_weights: list[str] = field(default_factory=list)  # digests, once it has ended
    name: str = field(default_factory=lambda: f"{time.time_ns()}-{os.getpid()}")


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
    stage_key: str | None = None
    waiting: str = ""  # what holds the ranks up
    rewound: list[str] = field(default_factory=list)  # stages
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
        self._stages = state_dir / "stages"
        self._link_requests = state_dir / "link-requests"
        self._saved, self._sigterm = state_dir / SAVED_FILE, state_dir / SIGTERM_FILE

    def open(self, briefing: Briefing) -> None:
        self.clear()
        for folder in (self._ranks, self._stages, self._link_requests):
            folder.mkdir(exist_ok=True)
        _write(self._briefing, briefing)

    def clear(self) -> None:
        for folder in (self._ranks, self._stages, self._link_requests):
            shutil.rmtree(folder, ignore_errors=True)
        for path in (self._report, self._stop_request, self._saved, self._sigterm):
            path.unlink(missing_ok=True)

    def briefing(self) -> Briefing:
        fields = json.loads(self._briefing.read_bytes())
        del fields["version"]
        return Briefing(**fields)

    def opened_at(self) -> float | None:
        """By the clock that files get their times from."""
        return self._briefing.stat().st_mtime if self._briefing.exists() else None

    def stack_file(self, pid: int) -> Path:
        return self._ranks / f"{pid}.stack"

    def sign_in(self, pid: int, whereabouts: Whereabouts) -> None:
        """In a file's name, which takes no room on a full disk."""
        with contextlib.suppress(OSError):
            mark = self._ranks / f"{pid}.{whereabouts}.rank"
            for earlier in self._ranks.glob(f"{pid}.*.rank"):
                earlier.rename(mark)
            mark.touch()

    def sign_out_the_dead(self) -> None:
        """Those of an earlier command in a shell script, whose loss must not be held against later ranks."""
        for pid in self.ranks():
            if not os.path.exists(f"/proc/{pid}"):
                self.sign_in(pid, "outside")

    def ranks(self) -> dict[int, str]:
        """Their whereabouts, by process id."""
        names = (path.name.split(".") for path in self._ranks.glob("*.*.rank"))
        return {int(pid): whereabouts for pid, whereabouts, _ in names}

    def log_stage(self, stage: StageLog) -> None:
        _write(self._stages / f"{stage.name}.json", stage)

    def stages(self) -> list[StageLog]:
        """In the order of their beginnings."""
        found = (_read(path, StageLog) for path in sorted(self._stages.glob("[0-9]*.json")))
        return [stage for stage in found if stage]

    def ask_for_links(self, action: Literal["restore", "link"], folder: Path) -> Path:
        """The supervisor deletes the returned symbolic link when it is done."""
        request = self._link_requests / f"{os.getpid()}.{action}"
        request.symlink_to(folder)
        return request

    def link_requests(self) -> list[Path]:
        return list(self._link_requests.iterdir())

    def saves(self) -> list[tuple[int, Path]]:
        """The process and the path of each call of torch.save() or safetensors."""
        lines = os.fsdecode(self._saved.read_bytes()).split("\0") if self._saved.exists() else []
        return [
            (int(pid), Path(path))
            for pid, _, path in (line.partition(" ") for line in lines)
            if pid.isdecimal()
        ]

    def got_sigterm(self) -> bool:
        """Whether a handler of the script's own has caught one."""
        return self._sigterm.exists()

    def request_stop(self) -> None:
        self._stop_request.touch()

    def stop_requested(self) -> bool:
        return self._stop_request.exists()

    def send(self, report: Report) -> None:
        _write(self._report, report)

    def receive(self) -> Report | None:
        return _read(self._report, Report)


def _read(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file, a power cut emptied it or another release wrote it."""
    try:
        fields = json.loads(path.read_bytes())
        known = {name: value for name, value in fields.items() if name in kind.__annotations__}
        return kind(**known) if fields.get("version") == VERSION else None
    except (AttributeError, OSError, TypeError, ValueError):
        return None


def _write(path: Path, message: Briefing | Report | StageLog) -> None:
    replace_on_any_disk(path, json.dumps({"version": VERSION, **asdict(message)}).encode(), durable=False)
