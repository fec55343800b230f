"""The entry points of the node's program: requests from the controller, and what its units run."""

import json
import os
import signal
import sys
from typing import Any

from hostprep.errors import HostprepError
from hostprep.node.checks.metrics import publish
from hostprep.node.jobs import outputs, removal
from hostprep.node.jobs.mounting import mount_all
from hostprep.node.jobs.status import status, statuses
from hostprep.node.jobs.units import log, pause, stop
from hostprep.node.jobs.volumes import require_volumes
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.reach import reach
from hostprep.node.system.machine import Machine, error_record
from hostprep.node.system.python import restart_in_distributions
from hostprep.node.writer import guard, steps
from hostprep.protocol.bench import BenchRequest
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.requests import FilesRequest, JobRequest, LogRequest, Request
from hostprep.protocol.snapshot import ProbeRequest

# Login scripts may print too, so the reply is the line that starts with this.
REPLY_MARK = "hostprep-reply "


def serve(request: Request, program: bytes) -> None:
    """Answer one request. `program` is this very code, which the guard needs to leave on the node."""
    # A dropped link must not end a step halfway.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.umask(0o022)
    reply: dict[str, Any]
    try:
        if os.geteuid() != 0:
            raise HostprepError(
                "hostprep needs root on the host", "Log in as root, or as a user who has sudo."
            )
        reply = {"result": answer(Machine(), request, program)}
    except (HostprepError, OSError) as error:
        reply = error_record(error)
    print(f"\n{REPLY_MARK}{json.dumps(reply)}", flush=True)


def answer(machine: Machine, request: Request, program: bytes = b"") -> object:
    match request["action"]:
        case "probe":
            return take_snapshot(machine, ProbeRequest(**request["arguments"])).to_json()
        case "reach":
            return reach(request["arguments"])
        case "bench":
            from hostprep.node.bench.measuring import measure

            return measure(machine, BenchRequest(**request["arguments"]))
        case "write":
            steps.perform(machine, HostPlan.from_json(request["plan"]), request["step"], program)
        case "piece":
            return outputs.stage(
                machine, request["job"], request["token"], request["folder"], request["spans"]
            )
        case "leave":
            removal.leave(machine, request["job"], request["hosts"], request["deployed_by"])
        case _:
            return _answer_about_job(machine, request)
    return None


def _answer_about_job(machine: Machine, request: JobRequest | LogRequest | FilesRequest) -> object:
    """By the job's name, which is left out where it is not installed."""
    found = {name: job for name, job in statuses(machine).items() if request["job"] in (None, name)}
    if request["action"] == "status" or not found:
        return found
    (name,) = found
    if request["action"] == "logs":
        return {name: log(machine, name, request["lines"], request["cursor"])}
    if request["action"] in ("checkpoints", "files", "outputs"):
        require_volumes(machine, filter(None, [found[name]["output_dir"], *found[name]["folders"]]))
    if request["action"] == "checkpoints":
        return {name: outputs.checkpoints(machine, name, found[name])}
    if request["action"] == "files":
        return {name: outputs.listing(machine, name, request["folder"], request["only"])}
    if request["action"] == "outputs":
        return {name: outputs.further_results(machine, name)}
    (pause if request["action"] == "pause" else stop)(machine, name)
    found[name] = status(machine, name)
    if request["action"] == "remove":
        removal.remove(machine, name)
    return found


def _supervise(name: str) -> int:
    restart_in_distributions(Machine())
    # Imported here because only a node that runs a job has psutil.
    from hostprep.node.supervisor import supervise

    machine, job = Machine(), JobPaths(name)
    os.umask(0o022)
    spec = JobSpec.loads(machine.text(job.spec) or "", job.spec)
    return supervise(spec, machine.text(job.start_token) or "")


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
