"""Handing plans to the playbook."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

from hostprep.assets import render
from hostprep.bundle import node_program
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.transport.plan_folder import write_folder
from hostprep.node.probe.records import lease
from hostprep.node.probe.system import system
from hostprep.protocol import paths
from hostprep.protocol.changes import REBOOT, Change
from hostprep.protocol.host_plan import HostPlan
from hostprep.provision.host import Host
from hostprep.provision.resources import Plan
from hostprep.provision.running_work import must_be_idle

_LOCK_TASK = "Take the lock"
# Ansible announces a task before it knows that it will skip it. Those that take time, and what they are for:
_TASK_NEEDS = {
    "Finish an interrupted dpkg run": "dpkg",
    "Install packages": "main package",
    "Write files and settings": "main",
    "Change the firewall and sshd": "guarded",
    "Confirm access over a new login": "guarded",
    "Add repositories": "sources",
    "Download the GPU stack": "stack package",
    "Make sure that the GPUs are idle, pausing jobs": "pause",
    "Install the GPU stack": "stack package",
    "Set the GPU stack up": "stack",
    "Reboot and wait": "reboot",
    "Build the job's environment with pip": "environment",
    "Copy the jobs' code": "upload",
    "Start the jobs": "start",
}


def order_for(fleet: Fleet, host: Host, plan: Plan, undoes: Sequence[str] = ()) -> HostPlan:
    holder = host.snapshot[lease]
    order = HostPlan(
        run=fleet.run.id,
        command=fleet.run.command,
        operator=fleet.run.operator,
        machine_id=host.snapshot[system]["machine_id"],
        changes=plan.changes,
        abandoned_run=holder["run"] if holder and fleet.run.knows_dead(holder["run"]) else None,
        forget=plan.forget,
        undoes=list(undoes),
        apt_lock_timeout=host.config.packages.lock_timeout,
        apt_runs=apt_runs(plan.changes),
        must_be_idle=must_be_idle(plan.changes),
        expendable=host.config.driver.expendable,
    )
    if not any(change.stage == "guarded" for change in plan.changes):
        return order
    unit = render("hostprep-revert.service.j2", program=paths.program(sha256(node_program()).hexdigest()))
    return replace(order, confirm_within=host.config.access.confirm_within, revert_unit=unit)


def apt_runs(changes: list[Change]) -> dict[str, list[str]]:
    """One transaction, after one for a pin, which apt reads only when it starts."""

    def word(change: Change) -> str:
        return change.name + {None: "-", "installed": ""}.get(change.after, f"={change.after}")

    packages = [change for change in changes if change.kind == "package" and change.stage == "stack"]
    if not packages:
        return {}
    named = [word(change) for change in packages if not change.details.get("by_upgrade")]
    verb = "install" if len(named) == len(packages) else "dist-upgrade"
    # Whatever apt would remove to make room, such as a working driver, is worth more than an addition.
    replaced = [
        c for c in packages if c.after is None or (c.before and c.needs == REBOOT and "linux-" not in c.name)
    ]
    limit = ["--no-remove"] if verb == "install" and not replaced else []
    runs = {"main": [verb, "--allow-downgrades", *limit, "--", *named]}
    if first := [word(change) for change in packages if change.details.get("first")]:
        runs["first"] = ["install", "--", *first]
    return runs


def carry_out(fleet: Fleet, orders: Mapping[str, HostPlan], uploads: Mapping[str, bytes]) -> set[str]:
    """Returns the hosts that got past the lock. What has changed on the others is somebody else's doing."""
    at_the_lock, begun = set(), set()

    def activity(host: str, task: str) -> str | None:
        if task == _LOCK_TASK:
            at_the_lock.add(host)
        elif host in at_the_lock:
            begun.add(host)
        changes = orders[host].changes
        involved = {word for c in changes for word in (c.kind, c.stage, f"{c.stage} {c.kind}")}
        return task if _TASK_NEEDS.get(task) in involved else None

    fleet.run.will_change_hosts()
    write_folder(
        fleet.run.scratch / "apply", {name: order.to_json() for name, order in orders.items()}, uploads
    )
    fleet.play("apply.yml", "apply", orders, activity)
    return begun
