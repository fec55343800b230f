"""The job's state as the supervisor keeps it: what a start means, and what counts as progress."""

import time
from dataclasses import replace
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node import jobstate
from hostprep.node.jobspec import JobSpec
from hostprep.node.jobstate import JobState
from hostprep.node.supervisor.output import say
from hostprep.training.channel import Report
from hostprep.training.checkpoints import is_unfinished, step_of, steps_in
from hostprep.training.files import replace_file

_REFRESH_SECONDS = 2


class Record:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._path = Path(spec.state_dir, jobstate.FILE_NAME)
        self._saved: JobState | None = None
        self._next_refresh = 0.0
        self._unwritable = False
        if self._path.exists():
            self.state = JobState.loads(self._path.read_bytes(), str(self._path))
        else:
            self.state = JobState("stopped", start_token="", boot_id="", updated=0)

    def start(self, token: str, boot_id: str) -> bool:
        """Apply the start rules, and return whether this start is meant to run the job."""
        last = self.state
        if token != last.start_token or not last.boot_id:
            self.state = JobState("running", token, boot_id, updated=0)
            if last.phase != "finished" and last.output_dir == self._spec.output_dir:
                self.state.checkpoint = last.checkpoint
                self.state.step, self.state.max_steps, self.state.loss = last.step, last.max_steps, last.loss
        elif last.phase == "finished" or (last.phase in ("stopped", "failed") and last.boot_id != boot_id):
            last.boot_id = boot_id  # the first start in a boot is systemd's own; the next is a person's
            return False
        else:
            if last.phase == "running":
                last.failures_in_a_row += 1
                last.reason = (
                    "the supervisor was killed" if last.boot_id == boot_id else "the machine went down"
                )
            if last.phase in ("running", "interrupted"):
                last.restarts += not self.out_of_retries()
            else:
                last.failures_in_a_row, last.reason, last.last_output = 0, "", []
            last.phase, last.boot_id = "running", boot_id
        self.state.output_dir = self._spec.output_dir
        return True

    def out_of_retries(self) -> bool:
        return self.state.failures_in_a_row > self._spec.retries

    def absorb(self, report: Report) -> None:
        state = self.state
        if report.step is not None:
            state.step, state.max_steps = report.step, report.max_steps
        if report.loss is not None:
            state.loss = report.loss
        if report.checkpoint is not None:
            state.checkpoint = report.checkpoint
            # Sealing the same steps again is no progress, or such a job would be restarted for ever.
            checkpoint = Path(report.checkpoint)
            folder, step = str(checkpoint.parent), step_of(checkpoint) or 0
            if step > state.furthest.get(folder, 0):
                state.furthest = {**state.furthest, folder: step}
                state.failures_in_a_row = 0

    def require_checkpoints(self) -> None:
        """Refuse to begin again at step 0 because a volume is not mounted."""
        if self.state.checkpoint is None:
            return
        folder = Path(self.state.checkpoint).parent
        if all(is_unfinished(folder, step) for step in steps_in(folder)):
            raise HostprepError(
                f"{self.state.checkpoint} was sealed earlier, but {folder} now holds no checkpoint",
                f"Mount or restore that folder. To begin again at step 0, delete {self._path}.",
            )

    def save(self) -> None:
        self.state.updated = time.time()
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        try:
            replace_file(self._path, self.state.dumps().encode())
        except OSError as error:
            # A full system disk must not end a run whose checkpoints go elsewhere.
            if self._saved is None:
                raise HostprepError(f"cannot write {self._path}: {error.strerror}") from error
            if not self._unwritable:
                say(f"WARNING: cannot write {self._path}: {error.strerror}")
            self._unwritable = True
        else:
            self._saved, self._unwritable = replace(self.state), False

    def refresh(self) -> None:
        if self.state != self._saved and time.monotonic() >= self._next_refresh:
            self.save()
