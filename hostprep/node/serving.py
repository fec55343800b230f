"""Answers the controller's requests. Each imports only what it needs, since most take less than that."""

import json
import os
import pwd
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, cast

from hostprep.errors import HostprepError
from hostprep.node.probe.machine import ProbedMachine
from hostprep.node.system.controller import wait_for_controller
from hostprep.node.system.machine import Machine, error_record
from hostprep.protocol.requests import (
    REFRESH_SECONDS,
    REPLY_MARK,
    WITHOUT_ROOT,
    FilesRequest,
    JobRequest,
    LogRequest,
    Request,
)


def serve(request: Request, program: bytes, follows: bool, logins_mask: int) -> None:
    """`program` is this very code, which the guard needs to leave on the node.

    With `follows`, replies go on until the controller closes stdin.
    """
    machine = ProbedMachine() if request["action"] == "probe" else Machine()
    # A dropped link must not end a step halfway. Unlike an ignored signal, a handler is not inherited.
    signal.signal(signal.SIGHUP, (lambda *_: None) if request["action"] == "exec" else signal.SIG_IGN)
    try:
        _require_rights(machine, request)
        if request["action"] == "exec":
            os.umask(logins_mask)
        if request["action"] == "receive":
            from hostprep.node import push

            push.receive(request["user"], request["folder"], lambda: _reply(None), **request["arguments"])
        for result in follow(machine, request) if follows else [answer(machine, request, program)]:
            _reply(result)
            if request["action"] == "piece" and request.get("is_sent") and request["spans"]:
                with open(cast(Any, result)["path"], "rb") as piece:
                    shutil.copyfileobj(piece, sys.stdout.buffer, 2**20)
    except BrokenPipeError:
        os._exit(1)
    except (HostprepError, OSError) as error:
        print(f"\n{REPLY_MARK}{json.dumps(error_record(error))}", flush=True)


def _reply(result: object) -> None:
    print(f"\n{REPLY_MARK}{json.dumps({'result': result})}", flush=True)


def _require_rights(machine: Machine, request: Mapping[str, Any]) -> None:
    """Someone who could read no job here has more likely forgotten sudo's password."""
    if os.geteuid() == 0 or request["action"] == "top":
        return
    if request["action"] == "exec" and request["as_login"]:
        return
    if request["action"] in WITHOUT_ROOT:
        from hostprep.node.jobs.status import installed, is_hidden

        names, user = installed(machine), pwd.getpwuid(os.geteuid()).pw_name
        if user == request.get("training_user") or not all(is_hidden(machine, name) for name in names):
            return
    remedy = "Log in as root or as a user who has sudo, and leave ansible_become and its user unset."
    raise HostprepError("hostprep needs root on the host", remedy)


def answer(machine: Machine, request: Request, program: bytes = b"") -> object:
    match request["action"]:
        case "probe":
            from hostprep.node.probe.collect import take_snapshot
            from hostprep.protocol.snapshot import ProbeRequest

            return take_snapshot(machine, ProbeRequest(**request["arguments"])).to_json()
        case "reach":
            from hostprep.node.probe.reach import reach

            return reach(request["arguments"])
        case "bench":
            from hostprep.node.bench.measuring import measure
            from hostprep.protocol.bench import BenchRequest

            return measure(machine, BenchRequest(**request["arguments"]))
        case "top":
            from hostprep.node.top.sample import sample

            return sample(machine, is_followed=False)
        case "exec":
            from hostprep.node import commands

            return commands.run_to_end(request["argv"])
        case "survey" | "unmark":
            from hostprep.node import push

            work: Any = push.survey if request["action"] == "survey" else push.unmark
            return work(machine, request["user"], request["folder"], **request["arguments"])
        case "write":
            from hostprep.node.writer import steps
            from hostprep.protocol.host_plan import HostPlan

            steps.perform(machine, HostPlan.from_json(request["plan"]), request["step"], program)
        case "piece":
            from hostprep.node.jobs.outputs import stage

            return stage(machine, request["job"], request["token"], request["folder"], request["spans"])
        case "removed":
            from hostprep.node.jobs.removal import removed_jobs

            return removed_jobs(machine, request["job"]) if os.geteuid() == 0 else {}
        case "leave":
            from hostprep.node.jobs.removal import leave

            leave(machine, request["job"], request["hosts"], request["deployed_by"])
        case _:
            return _answer_about_job(machine, cast("JobRequest | LogRequest | FilesRequest", request))
    return None


def _answer_about_job(machine: Machine, request: JobRequest | LogRequest | FilesRequest) -> object:
    """By the job's name, which is left out where it is not installed."""
    from hostprep.node.jobs.status import require_readable, status, statuses

    found = statuses(machine, request["job"])
    if request["action"] == "status" or not found:
        return found
    (name,) = found
    require_readable(machine, name)
    if request["action"] == "logs":
        from hostprep.node.jobs.logs import log

        return {name: log(machine, name, request["lines"], request["cursor"])}
    if request["action"] in ("checkpoints", "files", "outputs"):
        from hostprep.node.jobs import outputs
        from hostprep.node.jobs.volumes import require_volumes

        require_volumes(machine, filter(None, [found[name]["output_dir"], *found[name]["folders"]]))
        if request["action"] == "files":
            return {name: outputs.listing(machine, name, request["folder"], request["only"])}
        if request["action"] == "checkpoints":
            return {name: outputs.checkpoints(machine, name, found[name])}
        return {name: outputs.further_results(machine, name)}
    from hostprep.node.jobs import queue, removal, units

    changes = {"stop": units.stop, "remove": units.stop, "pause": units.pause}
    changes |= {"hold": units.stop_for_restart, "release": queue.release}
    changes[request["action"]](machine, name)
    found[name] = status(machine, name)
    if request["action"] == "remove":
        removal.remove(machine, name)
    return found


def follow(machine: Machine, request: Request) -> Iterator[object]:
    match request["action"]:
        case "logs":
            from hostprep.node.jobs.logs import followed

            yield from followed(machine, request["job"], request["lines"], request["cursor"])
        case "exec":
            from hostprep.node import commands

            yield from commands.run(request["argv"], is_followed=True)
        case "tensorboard":
            from hostprep.node.tensorboard import serve_tensorboard

            yield from serve_tensorboard(machine, str(request["job"]))
        case _:
            from hostprep.node.jobs.watch import watched_statuses
            from hostprep.node.top.sample import sample

            while True:
                is_top, began = request["action"] == "top", time.monotonic()
                yield sample(machine, is_followed=True) if is_top else watched_statuses(machine)
                if wait_for_controller(max(began + REFRESH_SECONDS - time.monotonic(), 0)) is None:
                    return
