"""The entry points of the node's program: requests from the controller, and what its units run."""

import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from hostprep.errors import HostprepError
from hostprep.node import job_removal, jobs, outputs
from hostprep.node.gate import HealthChecks
from hostprep.node.jobspec import EXIT_GAVE_UP
from hostprep.node.machine import Machine, describe
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.reach import reach
from hostprep.node.snapshot import Request
from hostprep.node.writer import guard, steps
from hostprep.node.writer.order import Order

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
            machine, Request(request["keys"], request["journal"], request["health"])
        ).to_json()
    if request["action"] == "reach":
        return reach(request["peers"])
    if request["action"] == "bench":
        from hostprep.node.bench import measuring, results

        return measuring.measure(machine, results.Order(**request["order"]))
    if request["action"] == "write":
        steps.perform(machine, Order.from_json(request["order"]), request["step"], program)
        return None
    if request["action"] == "piece":
        return outputs.stage(machine, request["job"], request["token"], request["folder"], request["spans"])
    if request["action"] == "leave":
        job_removal.leave(machine, request["job"], request["hosts"], request["deployed_by"])
        return None
    return _answer_about_job(machine, request)


def _answer_about_job(machine: Machine, request: dict[str, Any]) -> object:
    action, name = request["action"], request["job"]
    found = {job: status for job, status in jobs.statuses(machine).items() if name in (None, job)}
    if action == "status" or not found:
        return found
    if action == "logs":
        return {name: jobs.log(machine, name, request["lines"], request["cursor"])}
    if action == "checkpoints":
        return {name: outputs.checkpoints(machine, name, found[name])}
    if action == "files":
        return {name: outputs.listing(machine, name, request["folder"])}
    (jobs.pause if action == "pause" else jobs.stop)(machine, name)
    found[name] = jobs.status(machine, name)
    if action == "remove":
        job_removal.remove(machine, name)
    return found


def main(health: HealthChecks, publish_metrics: Callable[[Machine], None]) -> None:
    """`supervise NAME`, `metrics` or `guard`, as the units call them."""
    try:
        if sys.argv[1] == "supervise":
            sys.exit(jobs.run_under_systemd(sys.argv[2], health))
        (publish_metrics if sys.argv[1] == "metrics" else guard.watch)(Machine())
    except HostprepError as error:
        print(f"hostprep: {error.message}. {error.remedy}", file=sys.stderr)
        sys.exit(EXIT_GAVE_UP)
