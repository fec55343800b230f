"""The files through which the supervisor and the ranks on its node talk."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Literal, TypeVar

from hostprep.atomic import replace_on_any_disk, sync
from hostprep.errors import HostprepError
from hostprep.protocol.formats import parse_record
from hostprep.protocol.heartbeat import Heartbeat, RankError, RankReport, RankState, SaveInProgress, StageLog
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.protocol.variables import CONFIG_FILE, SAVED_FILE, SIGTERM_FILE

T = TypeVar("T")

VERSION = 1
# Ignored by a process that has no handler for it.
STACK_SIGNAL = signal.SIGURG


class Channel:
    def __init__(self, state_dir: Path) -> None:
        self._config = state_dir / CONFIG_FILE
        self._heartbeat = state_dir / "report.json"
        self._stop_request = state_dir / "stop-request"
        self._ranks = state_dir / "ranks"
        self._stages = state_dir / "stages"
        self._link_requests = state_dir / "link-requests"
        self._own_save = state_dir / "has-own-save"  # for as long as the run lasts
        self._saved, self._sigterm = state_dir / SAVED_FILE, state_dir / SIGTERM_FILE

    def open(self, config: RuntimeConfig) -> None:
        self.clear()
        for folder in (self._ranks, self._stages, self._link_requests):
            folder.mkdir(exist_ok=True)
        _write(self._config, config)

    def clear(self) -> None:
        for folder in (self._ranks, self._stages, self._link_requests):
            shutil.rmtree(folder, ignore_errors=True)
        for path in (self._heartbeat, self._stop_request, self._saved, self._sigterm):
            path.unlink(missing_ok=True)

    def forget_heartbeat(self) -> None:
        self._heartbeat.unlink(missing_ok=True)

    def runtime_config(self) -> RuntimeConfig:
        fields = json.loads(self._config.read_bytes())
        return RuntimeConfig(JobSpec(**fields["job"]), JobState(**fields["state"]), fields["has_links"])

    def opened_at(self) -> float | None:
        """By the clock that files get their times from."""
        return self._config.stat().st_mtime if self._config.exists() else None

    def stack_file(self, pid: int) -> Path:
        return self._ranks / f"{pid}.stack"

    def sign_in(self, pid: int, state: RankState) -> None:
        """In a file's name, which takes no space on a full disk."""
        with contextlib.suppress(OSError):
            mark = self._ranks / f"{pid}.{state}.rank"
            for earlier in self._ranks.glob(f"{pid}.*.rank"):
                earlier.rename(mark)
            mark.touch()

    def sign_out_the_dead(self) -> None:
        """Those of an earlier command in a shell script, whose loss must not be held against later ranks."""
        for pid in self.ranks():
            if not os.path.exists(f"/proc/{pid}"):
                self.sign_in(pid, "outside")

    def ranks(self) -> dict[int, str]:
        """Their states, by process id."""
        names = (path.name.split(".") for path in self._ranks.glob("*.*.rank"))
        return {int(pid): state for pid, state, _ in names}

    def report(self, report: RankReport) -> None:
        with contextlib.suppress(OSError):
            _write(self._ranks / f"{os.getpid()}.report", report)

    def reports(self) -> dict[int, RankReport]:
        """By process id."""
        found = {int(path.stem): _read(path, RankReport) for path in self._ranks.glob("[0-9]*.report")}
        return {pid: report for pid, report in found.items() if report}

    def note_error(self, error: RankError) -> None:
        """In place of that rank's last one. Only the job's user may read it, as it may quote a secret."""
        with contextlib.suppress(OSError):
            path = self._ranks / f"{error.rank}.error"
            path.touch(mode=0o600)
            path.write_text(json.dumps({"version": VERSION, **asdict(error)}))

    def forget_error(self, rank: int) -> None:
        with contextlib.suppress(OSError):
            (self._ranks / f"{rank}.error").unlink()

    def take_errors(self) -> list[RankError]:
        """The earliest first."""
        errors = list(filter(None, (_read(path, RankError) for path in self._ranks.glob("*.error"))))
        for error in errors:
            self.forget_error(error.rank)
        return sorted(errors, key=lambda error: error.time)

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

    def note_save(self, path: Path) -> None:
        with contextlib.suppress(OSError), open(self._saved, "ab") as file:
            file.write(os.fsencode(f"{os.getpid()} {os.path.abspath(path)}\0"))

    def announce_save(self, save: SaveInProgress | None) -> None:
        path = self._ranks / f"{os.getpid()}.save"
        with contextlib.suppress(OSError):
            _write(path, save) if save else path.unlink()

    def announced_saves(self) -> dict[int, SaveInProgress]:
        """By process id."""
        found = {int(path.stem): _read(path, SaveInProgress) for path in self._ranks.glob("[0-9]*.save")}
        return {pid: save for pid, save in found.items() if save}

    def note_own_save(self) -> None:
        """Before the first write to `resume.checkpoints`, so that what a kill leaves is never adopted."""
        if not self.has_own_save():
            self._own_save.touch()
            sync(self._own_save.parent)

    def has_own_save(self) -> bool:
        return self._own_save.exists()

    def forget_own_saves(self) -> None:
        self._own_save.unlink(missing_ok=True)

    def note_reading(self) -> None:
        (self._ranks / "has-read").touch()

    def has_been_read(self) -> bool:
        """Whether some process of this launch has opened a checkpoint of the script's own."""
        return (self._ranks / "has-read").exists()

    def claim_heartbeat(self) -> bool:
        """For the first process that asks, until it ends."""
        with contextlib.suppress(OSError):
            self._claim = open(self._ranks / "heartbeat.lock", "a")  # noqa: SIM115
            fcntl.lockf(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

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

    def send(self, heartbeat: Heartbeat) -> None:
        _write(self._heartbeat, heartbeat)

    def receive(self) -> Heartbeat | None:
        return _read(self._heartbeat, Heartbeat)


def _read(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file, a power cut emptied it or another release wrote it."""
    try:
        return parse_record(kind, path.read_bytes(), str(path), VERSION)
    except (HostprepError, OSError):
        return None


def _write(path: Path, message: RuntimeConfig | Heartbeat | StageLog | SaveInProgress | RankReport) -> None:
    replace_on_any_disk(path, json.dumps({"version": VERSION, **asdict(message)}).encode(), durable=False)
