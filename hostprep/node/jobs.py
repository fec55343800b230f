"""The jobs that are installed on this node: their status, their logs, stopping and pausing them."""

import os
import time
from contextlib import suppress
from typing import TypedDict

from hostprep.errors import HostprepError
from hostprep.node import files, jobstate, paths
from hostprep.node.changes import State, key
from hostprep.node.gate import HealthChecks
from hostprep.node.jobspec import JobSpec
from hostprep.node.jobstate import ACTIVE, JobState, Restart
from hostprep.node.kinds.filesystem import WholeFile
from hostprep.node.ledger import Ledger
from hostprep.node.machine import Machine
from hostprep.node.paths import JobPaths

_STOP_TIMEOUT = 24 * 3600  # the unit's own TimeoutStopSec ends it long before


class Place(TypedDict):
    """What a job's first start took from the configuration, and every later one keeps."""

    workdir: str
    runs_dir: str  # holds its output folder, unless the job file names one
    user: str


class Status(TypedDict):
    # pending (deployed, yet to start), running, waiting, stopped, finished or failed;
    # unknown to a user who may not read its state
    state: str
    start_token: str | None
    deployed_by: str  # the id of that run; ids sort by time
    is_paused: bool  # stopped by an apply, which owes it a resume
    hosts: list[str]
    rank: int | None
    place: Place | None
    has_peer_key: bool
    output_dir: str | None
    gpus: list[str]
    cause: str | None
    reason: str
    remedy: str
    ended: float | None
    restarts: int
    history: list[Restart]
    step: int | None
    max_steps: int | None
    loss: float | None
    losses: list[tuple[int, float]]
    seconds_per_step: float | None
    seconds_left: float | None
    training_share: float | None  # of the time since its start, in steps that were not lost
    checkpoint: str | None
    folders: list[str]  # of its checkpoints
    copied_step: int | None
    copy_problem: str | None
    last_output: list[str]
    run_ids: list[str]
    stages: list[str]
    resume: str  # hostprep, self, no or unknown
    saved: list[str]  # files besides logs and checkpoints


def statuses(machine: Machine) -> dict[str, Status]:
    return {name: status(machine, name) for name in machine.names(paths.JOBS) if is_installed(machine, name)}


def is_installed(machine: Machine, name: str) -> bool:
    job = JobPaths(name)
    may_enter = os.access(machine.path(job.folder), os.X_OK)
    return machine.exists(job.start_token if may_enter else job.unit_file)


def stored_state(machine: Machine, name: str) -> JobState | None:
    path = f"{JobPaths(name).state_dir}/{jobstate.FILE_NAME}"
    stored = files.read(machine, path)
    return JobState.loads(stored.data, path) if stored else None


def status(machine: Machine, name: str) -> Status:
    job = JobPaths(name)
    token, state, damage, is_hidden = None, None, "", False
    try:
        token = machine.text(job.start_token)
        state = stored_state(machine, name)
    except PermissionError:
        is_hidden = True
    except HostprepError as error:
        damage = f"{error.message}. {error.remedy}"
    spec, place = _description(machine, job)
    phase, reason = _phase(machine, job, state if state and state.start_token == token else None)
    if is_hidden and phase != "running":
        phase, reason = "failed" if phase == "failed" else "unknown", "only root and its user can read more"
    if damage:
        # Not "pending", or apply would run again a job that may have finished.
        phase, reason = "running" if phase == "running" else "failed", damage
    told = state or JobState("stopped", "", "", 0)
    is_told = bool(reason) and reason == told.reason
    pace = told.seconds_per_step if phase == "running" else None
    wall = told.wall_seconds + (max(time.time() - told.updated, 0) if phase in ACTIVE else 0)
    return Status(
        state=phase,
        start_token=token,
        deployed_by=_deployed_by(machine, job, token),
        is_paused=phase in ("stopped", "pending") and token in machine.lines(job.paused),
        hosts=spec.hosts if spec else [],
        rank=spec.rank if spec else None,
        place=place,
        has_peer_key=bool(spec and spec.peer_key_file) and machine.exists(job.peer_key),
        output_dir=spec.output_dir if spec else None,
        gpus=spec.gpus if spec else [],
        cause=(told.cause or None) if is_told else None,
        reason=reason,
        remedy=told.remedy if is_told else "",
        ended=told.updated if phase == told.phase and phase not in ACTIVE and told.updated else None,
        restarts=told.restarts,
        history=told.history,
        step=told.step,
        max_steps=told.max_steps,
        loss=told.loss,
        losses=told.losses,
        seconds_per_step=pace,
        seconds_left=pace * max(told.max_steps - (told.step or 0), 0) if pace and told.max_steps else None,
        training_share=min(told.step_seconds / wall, 1) if told.step_seconds and wall else None,
        checkpoint=told.checkpoint,
        folders=told.folders,
        copied_step=told.copied_step,
        copy_problem=told.copy_problem or None,
        last_output=told.last_output if phase == "failed" else [],
        run_ids=told.run_ids,
        stages=list(told.stages or told.folders),
        resume="hostprep" if told.checkpoint else told.resume or "unknown",
        saved=told.saved,
    )


def specs(machine: Machine) -> dict[str, JobSpec]:
    return {name: spec for name in machine.names(paths.JOBS) if (spec := _spec(machine, JobPaths(name)))}


def _spec(machine: Machine, job: JobPaths) -> JobSpec | None:
    """None where only the job's user may read it, or where a hand has broken it and apply is to mend it."""
    try:
        return JobSpec.loads(machine.text(job.spec) or "", job.spec)
    except (PermissionError, HostprepError):
        return None


def _description(machine: Machine, job: JobPaths) -> tuple[JobSpec | None, Place | None]:
    """The ledger's copy stands in for a file that a hand has broken."""
    for read in (WholeFile().read, _as_written):
        with suppress(PermissionError, HostprepError):
            if file := read(machine, job.spec):
                spec = JobSpec.loads(file["content"], job.spec)
                runs_dir = spec.site.get("runs_dir") or os.path.dirname(spec.output_dir)
                return spec, Place(workdir=spec.workdir, runs_dir=runs_dir, user=file["owner"])
    return None, None


def _deployed_by(machine: Machine, job: JobPaths, token: str | None) -> str:
    """From the ledger, since resuming a paused job gives it a new token."""
    with suppress(PermissionError, HostprepError):
        if written := _as_written(machine, job.start_token):
            token = written["content"]
    return (token or "").strip().partition(" ")[0]


def _as_written(machine: Machine, path: str) -> State:
    owned = Ledger.load(machine).owned.get(key("file", path))
    return owned["written"] if owned else None


def _phase(machine: Machine, job: JobPaths, state: JobState | None) -> tuple[str, str]:
    """The supervisor's word counts for how a job ended, and systemd's for whether it runs."""
    unit = machine.unit_properties(job.unit, "ActiveState", "SubState", "Result")
    if state and state.phase in ("finished", "failed"):
        return state.phase, state.reason
    if unit["ActiveState"] == "failed" or (state is None and unit.get("SubState") == "auto-restart"):
        return "failed", f"its supervisor could not run ({unit['Result']})"
    if unit["ActiveState"] != "inactive":
        return "waiting" if state and state.phase == "waiting" else "running", state.reason if state else ""
    return ("stopped", state.reason) if state else ("pending", "")


def stop(machine: Machine, name: str) -> None:
    job = JobPaths(name)
    files.remove(machine, job.paused)
    stop_unit(machine, name)
    # Once the supervisor has it on record, it sits a boot out by itself, and a start by hand lasts.
    if status(machine, name)["reason"].startswith(jobstate.ASKED_TO_STOP):
        machine.output("systemctl", "enable", "--no-reload", "--", job.unit)


def pause(machine: Machine, name: str) -> None:
    """The mark comes first, so that whichever apply comes next resumes the job."""
    job = JobPaths(name)
    if status(machine, name)["state"] in ACTIVE:
        _write_line(machine, job.paused, machine.text(job.start_token) or "")
        stop_unit(machine, name)


def resume(machine: Machine, name: str, run: str) -> None:
    job = JobPaths(name)
    if status(machine, name)["is_paused"]:
        # A new token, since the supervisor takes a stopped job's first start in a boot for systemd's own.
        token = f"{run} at {time.time()}"
        _write_line(machine, job.paused, f"{machine.text(job.start_token)}\n{token}")
        _write_line(machine, job.start_token, token)
        machine.output("systemctl", "enable", "--no-reload", "--now", "--", job.unit, timeout=600)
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


class Log(TypedDict):
    lines: list[str]
    cursor: str | None


def log(machine: Machine, name: str, lines: int, cursor: str | None) -> Log:
    since = f"--after-cursor={cursor}" if cursor else f"--lines={lines}"
    options = ("--quiet", "--all", "--output=cat", "--show-cursor", f"--unit={JobPaths(name).unit}")
    said = machine.output("journalctl", *options, since, timeout=120).splitlines()
    if said and said[-1].startswith("-- cursor: "):
        cursor = said.pop().removeprefix("-- cursor: ")
    return Log(lines=said, cursor=cursor)


def run_under_systemd(name: str, health: HealthChecks) -> int:
    # Imported here because only a node that runs a job has psutil.
    from hostprep.node.supervisor import supervise

    machine, job = Machine(), JobPaths(name)
    os.umask(0o022)
    spec = JobSpec.loads(machine.text(job.spec) or "", job.spec)
    return supervise(spec, machine.text(job.start_token) or "", health)
