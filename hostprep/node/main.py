"""What the units of the node's program run. The controller's requests go to `serving`."""

import os
import sys

from hostprep.errors import HostprepError
from hostprep.node.checks.metrics import publish
from hostprep.node.jobs.mounting import mount_all
from hostprep.node.jobs.queue import entry_of
from hostprep.node.system.machine import Machine
from hostprep.node.system.python import restart_in_distributions
from hostprep.node.writer import guard
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec
from hostprep.protocol.paths import JobPaths


def _supervise(name: str) -> int:
    restart_in_distributions(Machine())
    # Imported here because only a node that runs a job has psutil.
    from hostprep.node.supervisor import supervise

    machine, job = Machine(), JobPaths(name)
    os.umask(0o022)
    spec = JobSpec.loads(machine.text(job.spec) or "", job.spec)
    entry = entry_of(machine, name)
    return supervise(
        spec, machine.text(job.start_token) or "", entry if entry and entry["position"] else None
    )


def main() -> None:
    """`supervise NAME`, `mount UNIT...`, `metrics` or `guard`, as the units call them."""
    try:
        if sys.argv[1] == "supervise":
            sys.exit(_supervise(sys.argv[2]))
        if sys.argv[1] == "mount":
            mount_all(Machine(), sys.argv[2:])
        else:
            (publish if sys.argv[1] == "metrics" else guard.watch)(Machine())
    except HostprepError as error:
        print(f"hostprep: {error.message}. {error.remedy}", file=sys.stderr)
        sys.exit(EXIT_GAVE_UP)
