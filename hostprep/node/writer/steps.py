"""The steps of a run, as the playbook calls them: begin, a stage at a time, confirm, finish."""

from dataclasses import replace
from typing import cast

from hostprep.errors import HostprepError
from hostprep.node.jobs.units import pause, resume
from hostprep.node.probe import nvml, running_work
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.hardware import NVIDIA_VERSION_FILE
from hostprep.node.system import apt
from hostprep.node.system.machine import Machine
from hostprep.node.writer import applied, guard, journal
from hostprep.node.writer.journal import Journal
from hostprep.node.writer.kinds import KINDS, WRITABLE
from hostprep.node.writer.ledger import Ledger
from hostprep.node.writer.locking import exclusively, holds_lease, release_lease, take_lease
from hostprep.node.writer.transaction import Transaction, check, sweep_drafts
from hostprep.protocol.changes import Stage
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.wording import some_of


def perform(machine: Machine, order: HostPlan, step: str, program: bytes) -> None:
    # Outside the lock, which the guard may need while apt takes its time.
    if step in ("refresh", "sources"):
        apt.wait_for_lock(machine, order.apt_lock_timeout)
    if step == "refresh":
        apt.refresh_for(machine, [c.name for c in order.changes if c.kind == "package" and c.stage == "main"])
        return
    if step == "simulate":
        apt.require_no_surprises(machine, order.apt_runs["main"], order.names("package"))
        return
    _require_idle(machine, order, step)
    if step == "pause":
        for name in order.names("pause"):
            pause(machine, name)
        return
    with exclusively(machine):
        if step in ("done", "failed"):
            _finish(machine, order, step)
        elif step == "start":
            _start_jobs(machine, order)
        elif step == "confirm":
            guard.confirm(machine, order)
        elif step == "begin":
            _begin(machine, order)
        else:
            take_lease(machine, order)
            _write(machine, order, cast(Stage, step), program)
    if step == "sources" and order.names("refresh"):
        apt.refresh(machine, order.run)


def _require_idle(machine: Machine, order: HostPlan, step: str) -> None:
    """Hours may lie between a plan and a step that would disturb work."""
    fields = {"begin": order.must_be_idle, "pause": order.must_be_idle, "stack": ["containers"]}.get(step, [])
    if fields := [field for field in fields if field in order.must_be_idle]:
        now = running_work.Work.on(
            take_snapshot(machine, ProbeRequest(), running_work.SECTIONS), order.expendable
        )
        now = replace(now, jobs=[f"job {name}" for name in now.jobs if name not in order.names("pause")])
        if started := list(dict.fromkeys(name for field in fields for name in getattr(now, field))):
            raise HostprepError(
                f"{some_of(started, 3)} has started since the plan was made, and was left undisturbed",
                "Run the command again once that has ended.",
            )


def _journal(machine: Machine, order: HostPlan) -> Journal:
    return Journal(machine, order.run, order.command, order.operator, order.undoes)


def _begin(machine: Machine, order: HostPlan) -> None:
    if (machine.text("/etc/machine-id") or "") != order.machine_id:
        raise HostprepError("this plan was made for another machine", "Make a new plan for this one.")
    Ledger.load(machine)  # one that a newer release has written is refused before any package comes
    take_lease(machine, order)
    sweep_drafts(machine)
    try:
        # A stale plan stops here, before anything has changed.
        for change in order.changes:
            if change.kind in WRITABLE:
                check(machine, change)
    except HostprepError:
        release_lease(machine)
        raise
    log = _journal(machine, order)
    for change in order.changes:
        if change.kind in KINDS and change.kind not in WRITABLE:
            log.announce(journal.entry(change, was_owned=False))
    if order.applied is not None:
        applied.save(machine, order.applied)
    _write(machine, order, "early", b"")


def _write(machine: Machine, order: HostPlan, stage: Stage, program: bytes) -> None:
    ours = [change for change in order.changes if change.kind in WRITABLE or change.kind == "reload"]
    changes = [change for change in ours if change.stage == stage]
    if stage == "guarded":
        guard.carry_out(machine, order, changes, _journal(machine, order), program)
    elif changes or (stage == "early" and order.forget):
        forget = order.forget if stage == "early" else ()
        Transaction(machine, _journal(machine, order), guarded=False).carry_out(changes, forget)


def _start_jobs(machine: Machine, order: HostPlan) -> None:
    """After the wait for the other hosts, during which the lock was free."""
    take_lease(machine, order)
    outcome = "failed"
    try:
        _write(machine, order, "start", b"")
        for name in order.names("resume"):
            resume(machine, name, order.run)
        outcome = "done"
    finally:
        _finish(machine, order, outcome)


def _finish(machine: Machine, order: HostPlan, outcome: str) -> None:
    if not holds_lease(machine, order.run):
        return
    try:
        if outcome == "failed":
            guard.give_up(machine, order)
            # Most failures leave the old stack working, and idle GPUs cost money.
            for name in order.names("pause") if _could_train(machine) else ():
                resume(machine, name, order.run)
        last = journal.last_run(machine)
        if last and last["id"] == order.run and last["outcome"] != "reverted":
            if outcome == "done" and order.undoes:
                applied.take_back(machine, order.undoes)
            _journal(machine, order).conclude(outcome)
    finally:
        release_lease(machine)


def _could_train(machine: Machine) -> bool:
    return not machine.exists(NVIDIA_VERSION_FILE) or nvml.reading(machine)["fault"] is None
