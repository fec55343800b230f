"""Holding back whatever would disturb running work, and deciding whether a host may be rebooted."""

from collections.abc import Sequence
from dataclasses import replace

from hostprep.node.probe.hardware import FABRIC_MANAGER_UNIT
from hostprep.node.probe.running_work import Work
from hostprep.protocol.changes import REBOOT, Change
from hostprep.provision.host import Host
from hostprep.provision.resources import Note, Plan
from hostprep.wording import some_of

_WAIT = "Apply again once that has ended, or list it in driver.expendable."


def replaces_the_stack(change: Change) -> bool:
    is_moving = change.part == "packages.upgrade" or change.needs == REBOOT or change.before is not None
    return change.kind == "package" and change.stage == "stack" and is_moving


def _stops_the_fabric(change: Change) -> bool:
    return change.key == f"unit:{FABRIC_MANAGER_UNIT}" and not change.switches_on


def _restarts_docker(change: Change) -> bool:
    if change.kind == "package":
        return change.before is not None and change.name.startswith(("docker", "containerd", "moby"))
    is_stop = change.key == "unit:docker.service" and not change.switches_on
    return is_stop or "docker" in change.reloads or change.key == "reload:docker"


def _reloads_systemd(change: Change) -> bool:
    """Packages with units do so themselves, and so does enabling a unit that also has an init script."""
    if change.kind in ("package", "dpkg", "enablement"):
        return not change.is_workload and not change.name.startswith("hostprep-")
    return "systemd" in change.reloads or change.key == "reload:systemd"


def must_be_idle(changes: Sequence[Change]) -> list[str]:
    """The fields of Work that these changes would disturb."""
    on_gpus = any(replaces_the_stack(c) or _stops_the_fabric(c) or c.kind == "reboot" for c in changes)
    needed = {
        "jobs": on_gpus,
        "on_gpus": on_gpus,
        "containers": any(map(_restarts_docker, changes)),
        "fragile": any(map(_reloads_systemd, changes)),
    }
    return [field for field, is_needed in needed.items() if is_needed]


def spare_running_work(host: Host, plan: Plan) -> None:
    """A part is held whole, since half of one may be worse than none."""
    if not must_be_idle(plan.changes):
        return
    work = Work.on(host.snapshot, host.config.driver.expendable)
    if work.fragile:
        plan.changes = list(map(_without_needless_reload, plan.changes))
    held = {change.part: note for change in reversed(plan.changes) if (note := _obstacle(host, work, change))}
    refresh = [change for change in plan.changes if change.kind == "refresh"]
    for part, note in held.items():
        names = [change.name for change in plan.changes if change.part == part and change not in refresh]
        topic = "driver" if part == "packages.upgrade" else part.partition(".")[0]
        plan.notes.append(replace(note, subject=some_of(names, 3), topic=topic))
    if held:
        # One refresh serves every part, whichever asked first.
        plan.changes = [c for c in plan.changes if c.part not in held and c not in refresh]
        if any(c.stage == "stack" and c.kind == "package" for c in plan.changes):
            plan.changes += refresh
    if any(map(replaces_the_stack, plan.changes)):
        plan.changes += _pauses(work)


def _without_needless_reload(change: Change) -> Change:
    """systemd reads a new unit's file when it is first started."""
    is_new_unit = change.kind == "file" and change.before is None and change.name.endswith(".service")
    return replace(change, reloads=[]) if is_new_unit else change


def _waiting(action: str, disturbed: list[str], remedy: str = _WAIT) -> Note | None:
    return Note("waiting", "", f"{action} {some_of(disturbed, 3)}", remedy) if disturbed else None


def _obstacle(host: Host, work: Work, change: Change) -> Note | None:
    obstacles = []
    if replaces_the_stack(change):
        obstacles.append(_busy_gpus(host, work, "changing the GPU stack", change.needs == REBOOT))
    if _stops_the_fabric(change):
        users = [*work.on_gpus, *(f"job {name}" for name in work.jobs)]
        obstacles.append(_waiting("stopping Fabric Manager would break", users, "Wait until that has ended."))
    if _restarts_docker(change):
        obstacles.append(_waiting("restarting Docker would stop", work.containers))
    if _reloads_systemd(change):
        obstacles.append(_waiting("a systemd reload could take the GPUs from", work.fragile))
    return next(filter(None, obstacles), None)


def _busy_gpus(host: Host, work: Work, action: str, needs_reboot: bool) -> Note | None:
    if work.on_gpus:
        return _waiting(f"{action} would disturb", work.on_gpus)
    # Without the reboot, a paused job would have nothing to resume on.
    if host.intent.pause_jobs and (host.intent.reboot or not needs_reboot) and not host.cannot_pause:
        return None
    remedy = (
        f"With --pause-jobs{' --reboot' if needs_reboot else ''}, it saves, stops and resumes afterwards."
    )
    return _waiting(f"{action} would disturb job", work.jobs, host.cannot_pause or remedy)


def _pauses(work: Work) -> list[Change]:
    why = "it saves and stops first, and is resumed afterwards"
    return [Change("job", "pause", name, "running", "paused", why, "stack") for name in work.jobs]


def reboot_if_asked(host: Host, plan: Plan) -> None:
    """Once nothing else is left to do, and never into a kernel or driver that is known to be wrong."""
    reasons = [note for note in plan.notes if note.kind == "reboot"]
    if not (host.intent.reboot and reasons) or plan.changes:
        return
    if any(note.kind == "error" and note.topic == "driver" for note in plan.notes):
        return
    work = Work.on(host.snapshot, host.config.driver.expendable)
    if host.is_local:
        plan.notes.append(
            Note("waiting", "the reboot", "hostprep runs on this machine", "Reboot it yourself.")
        )
        return
    if obstacle := _busy_gpus(host, work, "it", needs_reboot=True):
        plan.notes.append(replace(obstacle, subject="the reboot", topic="driver"))
        return
    why = "; ".join(f"{note.subject}: {note.reason}" for note in reasons)
    plan.changes = [*_pauses(work), Change("driver", "reboot", "reboot", "needed", "done", why, "stack")]
