"""The jobs that are installed on this node: their status and their descriptions."""

import os
import pwd
import time
from contextlib import suppress
from typing import cast

from hostprep.errors import HostprepError
from hostprep.node.jobs.copy_status import copy_fields
from hostprep.node.jobs.placement import Placement
from hostprep.node.jobs.queue import entry_of, is_held
from hostprep.node.jobs.volumes import is_shared
from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.node.writer.ledger import Ledger
from hostprep.protocol import job_state, paths
from hostprep.protocol.assignment import SPARE
from hostprep.protocol.changes import State, key
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import ACTIVE, JobState, ShownPhase
from hostprep.protocol.job_status import JobStatus, Place
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.queue import QueueEntry
from hostprep.protocol.time_spent import time_spent

_AS_STORED = (
    *("restarts", "history", "losses", "folders", "run_ids", "saved", "assignments"),
    *("is_folder_shared", "of_nodes", "first_nodes_step"),
)


def statuses(machine: Machine, only: str | None = None) -> dict[str, JobStatus]:
    return {name: status(machine, name) for name in installed(machine) if only in (None, name)}


def installed(machine: Machine) -> list[str]:
    return [name for name in machine.names(paths.JOBS) if is_installed(machine, name)]


def is_installed(machine: Machine, name: str) -> bool:
    job = JobPaths(name)
    may_enter = os.access(machine.path(job.folder), os.X_OK)
    return machine.exists(job.start_token if may_enter else job.unit_file)


def is_hidden(machine: Machine, name: str) -> bool:
    return os.geteuid() != 0 and not os.access(machine.path(JobPaths(name).state_dir), os.X_OK)


def require_readable(machine: Machine, name: str) -> None:
    if is_hidden(machine, name):
        raise HostprepError(f"job {name} is another user's", "Log in as that user, or as one who has sudo.")


def user_of(machine: Machine, name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(machine.path(JobPaths(name).state_dir).stat().st_uid)
    except KeyError:
        raise HostprepError(f"the user of job {name} no longer exists") from None


def stored_state(machine: Machine, name: str) -> JobState | None:
    path = f"{JobPaths(name).state_dir}/{job_state.FILE_NAME}"
    stored = files.read(machine, path)
    return JobState.loads(stored.data, path) if stored else None


def status(machine: Machine, name: str, unit: dict[str, str] | None = None) -> JobStatus:
    """`unit` has its ActiveState and SubState, where the caller knows them."""
    job = JobPaths(name)
    token, state, damage, is_unread = None, None, "", False
    try:
        token = machine.text(job.start_token)
        state = stored_state(machine, name)
    except PermissionError:
        is_unread = True
    except HostprepError as error:
        damage = f"{error.message}. {error.remedy}"
    spec, place = _description(machine, job)
    number = 0
    with suppress(PermissionError, HostprepError):  # the supervisor fails on a damaged one, and says why
        if spec and spec.template:
            placement = Placement(spec, machine)
            spec, number = placement.spec, placement.assignment.number
    phase, reason = _phase(machine, job, state if state and state.start_token == token else None, unit)
    if is_unread:
        phase = phase if phase in ("running", "failed") else "unknown"
        reason = "only root and its user can read more"
    if damage:
        # Not "pending", or apply would run again a job that may have finished.
        phase, reason = "running" if phase == "running" else "failed", damage
    told = state or JobState("stopped", "", "", 0)
    is_told = reason == told.reason and bool(reason or (phase == "waiting" and told.cause == SPARE))
    per_step = told.seconds_per_step if phase == "running" else None
    steps_left = max((told.max_steps or 0) - (told.step or 0), 0)
    is_at_work = phase in ACTIVE and not told.is_queued and told.cause != SPARE
    since_update = max(time.time() - told.updated, 0) if is_at_work else 0
    wall = told.wall_seconds + since_update
    entry = entry_of(machine, name) or QueueEntry(position=0, needs=[])
    resume = "hostprep" if told.checkpoint and told.resume != "option" else told.resume or "unknown"
    known = {
        "state": phase,
        "start_token": token,
        "deployed_by": spec.deployment if spec and spec.spares else _deployed_by(machine, job, token),
        "is_paused": phase in ("stopped", "pending") and token in machine.lines(job.paused),
        "hosts": spec.hosts if spec else [],
        "rank": spec.rank if spec and not spec.is_spare else None,
        "is_spare": bool(spec and spec.is_spare),
        "spare_hosts": spec.spares if spec else [],
        "spares": told.spares if phase in ACTIVE else [],
        "replacements": spec.replacements if spec else [],
        "assignment": number,
        "addresses": spec.addresses if spec else {},
        "place": place,
        "has_peer_key": bool(spec and spec.peer_key_file) and machine.exists(job.peer_key),
        "output_dir": spec.output_dir if spec else None,
        "is_output_shared": spec is not None and is_shared(machine, spec.output_dir),
        "gpus": spec.gpus if spec else [],
        "needs": entry["needs"],
        "queue_position": entry["position"],
        "is_queued": told.is_queued,
        "is_held": not is_unread and is_held(machine, name),
        "cause": (told.cause or None) if is_told else None,
        "reason": reason,
        "remedy": told.remedy if is_told else "",
        "ended": told.updated if phase == told.phase and phase not in ACTIVE and told.updated else None,
        "seconds_per_step": per_step,
        "seconds_left": per_step * steps_left if per_step and told.max_steps else None,
        "training_share": min(told.step_seconds / wall, 1) if told.step_seconds and wall else None,
        "time_spent": time_spent(told, since_update),
        "slow_ranks": told.slow_ranks if is_at_work else [],
        "buffer_bytes": told.buffer_bytes if is_at_work else 0,
        "standby_bytes": told.standby_bytes if is_at_work else 0,
        "copy_problem": told.copy_problem or None,
        "last_output": told.last_output if phase == "failed" else [],
        "stages": list(told.stages or told.folders),
        "resume": resume,
        "level": job_state.LEVELS.get(resume),
        "has_outputs": bool(spec and (spec.outputs or spec.resume_checkpoints)),
    }
    known |= copy_fields(machine, spec, told)
    return cast(JobStatus, told.progress() | {name: getattr(told, name) for name in _AS_STORED} | known)


def spec_of(machine: Machine, name: str) -> JobSpec | None:
    return _description(machine, JobPaths(name))[0]


def specs(machine: Machine) -> dict[str, JobSpec]:
    """Without those that only the job's user may read, or that a hand has broken and apply is to fix."""
    found = {}
    for name in machine.names(paths.JOBS):
        with suppress(PermissionError, HostprepError):
            found[name] = JobSpec.loads(machine.text(JobPaths(name).spec) or "", JobPaths(name).spec)
    return found


def _description(machine: Machine, job: JobPaths) -> tuple[JobSpec | None, Place | None]:
    """The ledger's copy stands in for a file that a hand has broken."""
    for read in (_as_found, _as_written):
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


def _as_found(machine: Machine, path: str) -> State:
    file = files.read(machine, path)
    return file and {"content": file.text, "owner": files.user_name(file.access.uid)}


def _as_written(machine: Machine, path: str) -> State:
    owned = Ledger.load(machine).owned.get(key("file", path))
    return owned["written"] if owned else None


def _phase(
    machine: Machine, job: JobPaths, state: JobState | None, unit: dict[str, str] | None
) -> tuple[ShownPhase, str]:
    """The supervisor's word counts for how a job ended, and systemd's for whether it runs."""
    machine.require_systemd()
    if state and state.phase in ("finished", "failed"):
        return state.phase, state.reason
    unit = unit or machine.unit_properties(job.unit, "ActiveState", "SubState", "Result")
    if unit["ActiveState"] == "failed" or (state is None and unit.get("SubState") == "auto-restart"):
        return "failed", f"its supervisor could not run ({unit['Result']})"
    if unit["ActiveState"] != "inactive":
        return "waiting" if state and state.phase == "waiting" else "running", state.reason if state else ""
    return ("stopped", state.reason) if state else ("pending", "")
