"""The entry points of the node's program: requests from the controller, and what its units run."""

import json
import os
import signal
import sys
from typing import Any

from hostprep.errors import HostprepError
from hostprep.node.checks.launch_health import health
from hostprep.node.checks.metrics import publish
from hostprep.node.jobs import outputs, removal
from hostprep.node.jobs import status as jobs
from hostprep.node.jobs.units import log, pause, stop
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.reach import reach
from hostprep.node.system.machine import Machine, describe
from hostprep.node.writer import guard, steps
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.snapshot import ProbeRequest

# Login scripts may print too, so the reply is the line that starts with this.
REPLY_MARK = "hostprep-reply "


def serve(request: dict[str, Any], program: bytes) -> None:
    """Answer one request. `program` is this very code, which the guard needs to leave on the node."""
    # A dropped link must not end a step halfway.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.umask(0o022)
    reply: dict[str, Any]
    try:
        reply = {"result": answer(Machine(), request, program)}
    except (HostprepError, OSError) as error:
        reply = {"error": describe(error), "remedy": error.remedy if isinstance(error, HostprepError) else ""}
    print(f"\n{REPLY_MARK}{json.dumps(reply)}", flush=True)


def answer(machine: Machine, request: dict[str, Any], program: bytes) -> object:
    if os.geteuid() != 0:
        raise HostprepError("hostprep needs root on the host", "Log in as root, or as a user who has sudo.")
    if request["action"] == "probe":
        return take_snapshot(
            machine, ProbeRequest(request["keys"], request["journal"], request["health"])
        ).to_json()
    if request["action"] == "reach":
        return reach(request["peers"])
    if request["action"] == "bench":
        from hostprep.node.bench import measuring
        from hostprep.protocol import bench

        return measuring.measure(machine, bench.BenchRequest(**request["order"]))
    if request["action"] == "write":
        steps.perform(machine, HostPlan.from_json(request["order"]), request["step"], program)
        return None
    if request["action"] == "piece":
        return outputs.stage(machine, request["job"], request["token"], request["folder"], request["spans"])
    if request["action"] == "leave":
        removal.leave(machine, request["job"], request["hosts"], request["deployed_by"])
        return None
    return _answer_about_job(machine, request)


def _answer_about_job(machine: Machine, request: dict[str, Any]) -> object:
    action, name = request["action"], request["job"]
    found = {job: status for job, status in jobs.statuses(machine).items() if name in (None, job)}
    if action == "status" or not found:
        return found
    if action == "logs":
        return {name: log(machine, name, request["lines"], request["cursor"])}
    if action == "checkpoints":
        return {name: outputs.checkpoints(machine, name, found[name])}
    if action == "files":
        return {name: outputs.listing(machine, name, request["folder"])}
    (pause if action == "pause" else stop)(machine, name)
    found[name] = jobs.status(machine, name)
    if action == "remove":
        removal.remove(machine, name)
    return found


def _supervise(name: str) -> int:
    # Imported here because only a node that runs a job has psutil.
    from hostprep.node.supervisor import supervise

    machine, job = Machine(), JobPaths(name)
    os.umask(0o022)
    spec = JobSpec.loads(machine.text(job.spec) or "", job.spec)
    return supervise(spec, machine.text(job.start_token) or "", health)


def main() -> None:
    """`supervise NAME`, `metrics` or `guard`, as the units call them."""
    try:
        if sys.argv[1] == "supervise":
            sys.exit(_supervise(sys.argv[2]))
        (publish if sys.argv[1] == "metrics" else guard.watch)(Machine())
    except HostprepError as error:
        print(f"hostprep: {error.message}. {error.remedy}", file=sys.stderr)
        sys.exit(EXIT_GAVE_UP)
