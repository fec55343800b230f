"""Pure functions from a snapshot to findings."""

from hostprep.checks import disks, gpus, services
from hostprep.checks.findings import Check, Findings, Verdict
from hostprep.node.machine import UnreadableError, UnsupportedError
from hostprep.node.snapshot import Snapshot

# The ids are part of doctor's output, and stay.
CHECKS: dict[str, Check] = {
    "gpu.driver": gpus.driver,
    "gpu.count": gpus.count,
    "disk.space": disks.free_space,
    "units.failed": services.no_failed_units,
    "jobs.failed": services.no_failed_jobs,
}


def run_checks(snapshot: Snapshot) -> Findings:
    return {name: _verdict(check, snapshot) for name, check in CHECKS.items()}


def _verdict(check: Check, snapshot: Snapshot) -> Verdict:
    try:
        return check(snapshot)
    except UnsupportedError as error:
        return Verdict("skip", error.message)
    except UnreadableError as error:
        return Verdict("unknown", "could not look", [error.message], error.remedy)
