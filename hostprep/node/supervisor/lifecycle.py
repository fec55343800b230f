"""A job from one start to its finish, stop or failure: the one restart policy."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.jobspec import EXIT_GAVE_UP, JobSpec
from hostprep.node.jobstate import Phase
from hostprep.node.supervisor import processes, systemd, workspace
from hostprep.node.supervisor.attempt import Attempt, Ending
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.record import Record
from hostprep.node.supervisor.signals import StopRequest, stop_signals
from hostprep.training.channel import Channel

_TICK_SECONDS = 0.1
_LONGEST_BACK_OFF_SECONDS = 60


def supervise(spec: JobSpec, start_token: str) -> int:
    """Run the job until it finishes or is stopped (0), or fails for good (EXIT_GAVE_UP).

    Call it from the main thread. A token that differs from the stored one is a start by the user.
    """
    watchdog = systemd.Watchdog()
    with _only_supervisor(spec), stop_signals() as stop, watchdog.feeding():
        record = Record(spec)
        channel = Channel(Path(spec.state_dir))
        # A killed supervisor may have missed its job's last checkpoint.
        if record.state.phase == "running" and (report := channel.receive()):
            record.absorb(report)
        runs = record.start(start_token, systemd.boot_id())
        channel.clear()
        record.save()
        systemd.notify("READY=1")
        if not runs:
            say(f"not starting {spec.name}: its state is {record.state.phase}")
            return 0
        return _Lifecycle(spec, record, stop, watchdog).run()


@contextlib.contextmanager
def _only_supervisor(spec: JobSpec) -> Iterator[None]:
    with open(Path(spec.state_dir, "supervisor.lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostprepError(f"job {spec.name} is already running here", "Stop it first.") from None
        yield


class _Lifecycle:
    def __init__(self, spec: JobSpec, record: Record, stop: StopRequest, watchdog: systemd.Watchdog) -> None:
        self._spec = spec
        self._record = record
        self._state = record.state
        self._stop = stop
        self._watchdog = watchdog
        self._phase_after_stop: Phase | None = None

    def run(self) -> int:
        try:
            phase, reason = self._run_attempts()
        except HostprepError as error:
            phase, reason = "failed", f"{error.message}. {error.remedy}".strip()
        except OSError as error:
            phase, reason = "failed", f"cannot set the job up: {error}"
        self._state.phase, self._state.reason = phase, reason
        if phase == "finished":
            self._state.failures_in_a_row, self._state.last_output = 0, []
        self._record.save()
        say(f"{self._spec.name} {phase}" + (f": {reason}" if reason else ""))
        return EXIT_GAVE_UP if phase == "failed" else 0

    def _run_attempts(self) -> tuple[Phase, str]:
        self._kill_orphans()
        if self._record.out_of_retries():
            return "failed", self._why_giving_up()
        self._record.require_checkpoints()  # before an empty output folder is made in their place
        workspace.prepare(self._spec)
        say(f"starting {self._spec.name}" + (f" again: {self._state.reason}" if self._state.reason else ""))
        while True:
            ending = Attempt(self._spec, self._record, self._stop, self._pause).run()
            stage = ending.report.stage if ending.report else None
            if ending.report and stage == "refused":
                return "failed", ending.report.refusal
            if self._stop.made:
                return self._stopped(saved=stage == "stopped")
            if stage == "stopped":
                self._state.reason = f"another node stopped the job at step {self._state.step}"
                say(f"{self._state.reason}; restarting to wait for it")
            elif ending.status == 0 and not ending.hang:
                return "finished", ""
            elif not self._may_retry(ending):
                return "failed", self._why_giving_up()
            self._record.save()
            self._back_off()
            if self._stop.made:
                return self._stopped(saved=stage == "stopped")
            self._record.require_checkpoints()
            self._state.restarts += 1
            self._record.save()

    def _kill_orphans(self) -> None:
        if left := processes.orphans(self._spec.state_dir):
            say(f"killing {len(left)} process(es) that an earlier supervisor left behind")
            processes.kill_all(lambda: processes.orphans(self._spec.state_dir))

    def _may_retry(self, ending: Ending) -> bool:
        state = self._state
        state.failures_in_a_row += 1
        state.reason, state.last_output = ending.describe(), ending.last_output
        if self._record.out_of_retries():
            return False
        say(
            f"attempt failed because {state.reason}; "
            f"retry {state.failures_in_a_row} of {self._spec.retries} in {self._back_off_seconds()} s"
        )
        return True

    def _why_giving_up(self) -> str:
        failures = self._state.failures_in_a_row
        return self._state.reason + (f" ({failures} failures with no new checkpoint)" if failures > 1 else "")

    def _back_off_seconds(self) -> int:
        return min(1 << max(self._state.failures_in_a_row - 1, 0), _LONGEST_BACK_OFF_SECONDS)

    def _back_off(self) -> None:
        until = time.monotonic() + self._back_off_seconds()
        while time.monotonic() < until and not self._stop.made:
            self._pause()

    def _pause(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._watchdog.alive()
        if self._stop.made:
            self._acknowledge_stop()

    def _acknowledge_stop(self) -> Phase:
        """Decided when the request comes: a shutdown during the save does not undo a user's stop."""
        if self._phase_after_stop is None:
            self._phase_after_stop = "interrupted" if systemd.is_shutting_down() else "stopped"
            say(f"stopping; the job has {self._spec.stop_timeout} s to save")
        return self._phase_after_stop

    def _stopped(self, *, saved: bool) -> tuple[Phase, str]:
        phase = self._acknowledge_stop()
        cause = "the machine shut down" if phase == "interrupted" else "asked to stop"
        return phase, cause + (f"; saved at step {self._state.step}" if saved else "")
