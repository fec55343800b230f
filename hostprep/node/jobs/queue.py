"""Whose turn it is on this node. Nothing keeps the queue: each job looks at those before it."""

import math
import time
from contextlib import suppress

from hostprep.errors import HostprepError
from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.queue import QueueEntry, entry_in, needs_of

# A controller that is killed in a restart must not keep the queue waiting for good.
RESTART_SECONDS = 3600


def entry_of(machine: Machine, name: str) -> QueueEntry | None:
    """None if what the job needs cannot be told."""
    job = JobPaths(name)
    with suppress(PermissionError, HostprepError):
        if entry := entry_in(machine.text(job.unit_file) or ""):
            return entry
        # A stored unit may have no entry.
        spec = JobSpec.loads(machine.text(job.spec) or "", job.spec)
        return QueueEntry(position=0, needs=needs_of(spec, spec.gpus))
    return None


def job_ahead(machine: Machine, name: str, own: QueueEntry) -> str | None:
    """The nearest of the earlier jobs that need something of this one's and have not ended."""
    earlier = []
    for other in machine.names(paths.JOBS):
        if other != name and machine.exists(JobPaths(other).unit_file):
            entry = entry_of(machine, other) or QueueEntry(position=0, needs=own["needs"])
            if (entry["position"], other) < (own["position"], name) and {*entry["needs"]} & {*own["needs"]}:
                earlier.append((entry["position"], other))
    return next((other for _, other in sorted(earlier, reverse=True) if _is_pending(machine, other)), None)


def _is_pending(machine: Machine, name: str) -> bool:
    """At a boot, a unit that is yet to start has a job of systemd's.

    A hold is made before a stop and lifted after the start, so it is looked at on both sides.
    """
    if is_held(machine, name):
        return True
    unit = machine.unit_properties(JobPaths(name).unit, "ActiveState", "Job")
    has_ended = unit["ActiveState"] in ("inactive", "failed") and not unit.get("Job")
    return not has_ended or is_held(machine, name)


def is_held(machine: Machine, name: str) -> bool:
    with suppress(ValueError):
        return time.time() < float(machine.text(JobPaths(name).hold) or 0)
    return False


def hold(machine: Machine, name: str, seconds: float = math.inf) -> None:
    """Keep the job's turn while it is stopped."""
    files.write(machine, JobPaths(name).hold, files.File.ours(f"{time.time() + seconds}\n".encode()))


def release(machine: Machine, name: str) -> None:
    files.remove(machine, JobPaths(name).hold)
