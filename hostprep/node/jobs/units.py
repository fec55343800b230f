"""A job's systemd unit: stopping, pausing and resuming it."""

import time

from hostprep.node.jobs import queue
from hostprep.node.jobs.status import status, stored_state
from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.paths import JobPaths

_STOP_TIMEOUT = 24 * 3600  # the unit's own TimeoutStopSec ends it long before


def stop(machine: Machine, name: str) -> None:
    _stop(machine, name)
    queue.release(machine, name)


def stop_for_restart(machine: Machine, name: str) -> None:
    """The jobs that are queued behind it go on waiting, until the controller releases it."""
    queue.hold(machine, name, queue.RESTART_SECONDS)
    _stop(machine, name)


def _stop(machine: Machine, name: str) -> None:
    job = JobPaths(name)
    files.remove(machine, job.paused)
    stop_unit(machine, name)
    # Once the supervisor has it on record, it sits a boot out by itself, and a start by hand lasts.
    state = stored_state(machine, name) if status(machine, name)["state"] == "stopped" else None
    if state and state.phase == "stopped":
        machine.output("systemctl", "enable", "--no-reload", "--", job.unit)


def pause(machine: Machine, name: str) -> None:
    """The mark comes first, so that whichever apply comes next resumes the job."""
    job = JobPaths(name)
    if status(machine, name)["state"] in ACTIVE:
        _write_line(machine, job.paused, machine.text(job.start_token) or "")
        queue.hold(machine, name)
        stop_unit(machine, name)


def resume(machine: Machine, name: str, run: str) -> None:
    job = JobPaths(name)
    if status(machine, name)["is_paused"]:
        # A new token, since the supervisor takes a stopped job's first start in a boot for systemd's own.
        token = f"{run} at {time.time()}"
        _write_line(machine, job.paused, f"{machine.text(job.start_token)}\n{token}")
        _write_line(machine, job.start_token, token)
        machine.output("systemctl", "enable", "--no-reload", "--now", "--", job.unit, timeout=600)
        queue.release(machine, name)
        files.remove(machine, job.paused)


def _write_line(machine: Machine, path: str, line: str) -> None:
    files.write(machine, path, files.File.ours(f"{line}\n".encode()))


def stop_unit(machine: Machine, name: str) -> None:
    """Disabled as well, so that it stays stopped even if its supervisor never hears of the stop."""
    unit = JobPaths(name).unit
    if machine.exists(JobPaths(name).unit_file):
        machine.output("systemctl", "disable", "--no-reload", "--", unit)
    if machine.unit_properties(unit, "ActiveState")["ActiveState"] not in ("inactive", "failed"):
        machine.output("systemctl", "stop", "--", unit, timeout=_STOP_TIMEOUT)
