"""The jobs' statuses for someone who asks every few seconds, however many trials a sweep has left here."""

import os
from contextlib import suppress

from hostprep.node.jobs.status import installed, status
from hostprep.node.system.machine import Machine
from hostprep.protocol import job_state
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.paths import JobPaths

_known: dict[str, tuple[object, JobStatus]] = {}


def watched_statuses(machine: Machine) -> dict[str, JobStatus]:
    names, found = installed(machine), {}
    units = machine.unit_states("hostprep-job@*") if names else {}
    for name in names:
        job = JobPaths(name)
        unit = units.get(job.unit, {"ActiveState": "inactive", "SubState": "dead"})
        files = (job.folder, job.unit_file, f"{job.state_dir}/{job_state.FILE_NAME}")
        stamp = (machine.root, unit, *(_changed(machine, path) for path in files))
        if name not in _known or _known[name][0] != stamp:
            # Only of a unit that has failed is there more to ask.
            is_enough = unit["ActiveState"] in ("active", "inactive")
            _known[name] = stamp, status(machine, name, unit if is_enough else None)
        found[name] = _known[name][1]
    return found


def _changed(machine: Machine, path: str) -> int | None:
    with suppress(OSError):
        return os.stat(machine.path(path)).st_mtime_ns
    return None
