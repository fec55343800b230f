"""The difference between what the topics want and what the probe found. Plans and drift are both this."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hostprep.config.schema import HostConfig
from hostprep.errors import UnreadableError, UnsupportedError
from hostprep.node.probe.records import ledger
from hostprep.node.probe.ssh import sshd
from hostprep.node.probe.system import apt, system
from hostprep.node.writer.ledger import Owned
from hostprep.node.writer.reloads import RELOADS
from hostprep.protocol.changes import IMPAIRED, REBOOT, Change, Stage, in_safe_order, split_key
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision import second_login
from hostprep.provision.busy_hosts import note_cloud_init
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import EVERYTHING, PROBED, CannotError, Item, Note, Plan, Resource
from hostprep.provision.running_work import reboot_if_asked, replaces_the_stack, spare_running_work
from hostprep.provision.source_conflicts import repair_sources
from hostprep.provision.topics import (
    access,
    containers,
    driver,
    kernel,
    monitoring,
    network,
    packages,
    scratch,
    storage,
    training,
    upgrade,
)
from hostprep.provision.topics.shared import parts as shared
from hostprep.provision.topics.shared.in_use import spare_users_of_nfs
from hostprep.wording import some_of

PARTS = [
    part
    for topic in (
        packages,
        kernel,
        storage,
        shared,
        network,
        training,
        access,
        driver,
        containers,
        monitoring,
    )
    for part in topic.PARTS
]


def request_for(config: HostConfig, parts: Sequence[Part]) -> ProbeRequest:
    return ProbeRequest([key for part in parts if part.enabled(config) for key in part.reads(config)])


def plan_host(host: Host, parts: Sequence[Part]) -> Plan:
    plan = _plan(host, parts)
    # The simulated upgrade knows nothing of a driver that is about to be replaced.
    is_driver_first = upgrade.PART in parts and any(
        replaces_the_stack(c) and c.topic == "driver" for c in plan.changes
    )
    if awaited := _what_workloads_await(host, plan):
        now = [part for part in parts if not (is_driver_first and part is upgrade.PART)]
        plan = replace(_plan(replace(host, awaits=awaited), now), awaited=awaited)
    if is_driver_first:
        plan.notes.append(Note("deferred", "the upgrade", "it follows the driver's change", topic="packages"))
    if plan.has("refresh"):
        reason = "they are chosen again once apt's lists are fetched, and may then differ"
        plan.notes.append(Note("deferred", "the GPU stack's packages", reason, topic="driver"))
    reboot_if_asked(host, plan)
    return plan


def _plan(host: Host, parts: Sequence[Part]) -> Plan:
    plan = compare(host, parts)
    if not all(part.is_workload for part in parts):
        finish_earlier_runs(host, plan)
    hold_what_cannot_be_confirmed(host, plan)
    spare_users_of_nfs(host, plan)
    spare_running_work(host, plan)
    _defer_what_needs_the_driver(plan)
    return plan


def _defer_what_needs_the_driver(plan: Plan) -> None:
    """From the moment that its packages move until the reboot, the loaded driver answers nobody."""
    if not any(replaces_the_stack(change) and change.needs == REBOOT for change in plan.changes):
        return
    ours = [change for change in plan.changes if change.topic == "driver" and change.stage == "stack"]
    if live := [c for c in ours if c.kind == "gpu_setting" or (c.kind == "unit" and c.switches_on)]:
        plan.changes = [change for change in plan.changes if change not in live]
        subject = some_of([change.name for change in live], 3)
        plan.notes.append(Note("deferred", subject, "it needs the new driver loaded", topic="driver"))


def _what_workloads_await(host: Host, plan: Plan) -> str:
    if any(map(replaces_the_stack, plan.changes)):
        return "the GPU stack's packages"
    if points := [change.name for change in plan.changes if change.kind == "mounted" and change.after]:
        return f"the mount of {some_of(points)}"
    reboots = [note for note in plan.notes if note.kind == "reboot"]
    if any(host.intent.reboot or note.gpus_wait_for_it for note in reboots):
        return "the reboot"
    return "the reboot" if host.intent.reboot and any(c.needs == REBOOT for c in plan.changes) else ""


def compare(host: Host, parts: Sequence[Part]) -> Plan:
    plan = Plan()
    wanted: dict[str, tuple[Part, Resource]] = {}
    kept: set[str] = set()
    for part in parts:
        for item in _items(host, part):
            if isinstance(item, Resource):
                if item.key not in wanted or wanted[item.key][0].is_default:
                    wanted[item.key] = (part, item)
                continue
            plan.notes.append(replace(item, topic=part.topic, part=part.name))
            owned_by_part = [key for key, owned in host.owned.items() if owned["part"] == part.name]
            kept.update(owned_by_part if item.keeps == EVERYTHING else item.keeps)

    for part, resource in wanted.values():
        _compare_one(host, part, resource, plan)
    planned = {
        part.name
        for part in parts
        if not part.is_workload and (part.enabled(host.config) or not part.stays_when_off)
    }
    for key, owned in host.owned.items():
        if owned["part"] in planned and key not in wanted and key not in kept:
            _clean_up(host, key, owned, plan)
    plan.changes = in_safe_order(plan.changes)
    return plan


def _items(host: Host, part: Part) -> list[Item]:
    """All of a part's resources or none: half a firewall is worse than no firewall."""
    subject = part.subject or part.name.partition(".")[2] or "files"
    try:
        return list(part.wants(host)) if part.enabled(host.config) else []
    except UnsupportedError as error:
        return [Note("not_applicable", subject, error.message, keeps=EVERYTHING)]
    except CannotError as error:
        return [Note("error", subject, error.message, error.remedy, keeps=EVERYTHING)]
    except UnreadableError as error:
        return [Note("unknown", subject, error.message, error.remedy, keeps=EVERYTHING)]


def _compare_one(host: Host, part: Part, resource: Resource, plan: Plan) -> None:
    try:
        now = host.snapshot.state_of(resource.key) if resource.found is PROBED else resource.found
        unchecked = any(host.snapshot.state_of(key) is None for key in resource.comes_with)
    except UnsupportedError as error:
        plan.notes.append(Note("not_applicable", resource.name, error.message, topic=part.topic))
        return
    except UnreadableError as error:
        plan.notes.append(Note("unknown", resource.name, error.message, error.remedy, topic=part.topic))
        return
    plan.compared += 1
    if now != resource.state or resource.always:
        plan.changes.append(
            Change(
                part.name,
                resource.kind,
                resource.name,
                before=now,
                after=resource.state,
                why=resource.why,
                stage=resource.stage,
                reloads=list(resource.reloads),
                needs=resource.needs,
                unchecked=unchecked,
                details=resource.details,
            )
        )


def _clean_up(host: Host, key: str, owned: Owned, plan: Plan) -> None:
    kind, name = split_key(key)
    try:
        now = host.snapshot.state_of(key)
    except UnsupportedError:
        plan.forget.append(key)
        return
    except UnreadableError as error:
        plan.notes.append(
            Note("unknown", name, error.message, error.remedy, topic=owned["part"].partition(".")[0])
        )
        return
    # A value that someone has set since is theirs. hostprep's own files and blocks go, edited or not.
    is_on = now == IMPAIRED and owned["written"] == "active"
    is_ours = bool(now) if kind in ("file", "block") else is_on or now == owned["written"]
    stays = kind == "directory" or owned["part"] == scratch.PART.name
    if stays or not is_ours or now == owned["original"]:
        plan.forget.append(key)
        return
    stage: Stage = "guarded" if owned["stage"] == "guarded" else "main"
    why = "not in the configuration any more"
    plan.changes.append(
        Change(owned["part"], kind, name, now, owned["original"], why, stage, owned["reloads"], release=True)
    )


def finish_earlier_runs(host: Host, plan: Plan) -> None:
    repair_sources(host, plan)
    note_cloud_init(host, plan)
    try:
        plan.changes += unfinished_work(host, plan.changes)
        if host.snapshot[apt]["interrupted"]:
            half_installed = host.snapshot[apt]["half_installed"]
            why = "apt installs nothing until that is finished"
            plan.changes.insert(0, Change("packages", "dpkg", "dpkg", half_installed, [], why, "early"))
    except UnreadableError as error:
        plan.notes.append(Note("unknown", "unfinished runs", error.message, error.remedy))


def unfinished_work(host: Host, planned: Iterable[Change]) -> list[Change]:
    records = host.snapshot[ledger]
    coming = {name for change in planned for name in change.reloads}
    why = "an interrupted run changed its files"
    work = [
        Change(
            "hostprep", "reload", name, "pending", "done", why, "guarded" if RELOADS[name].guarded else "main"
        )
        for name in records["pending_reloads"]
        if name not in coming
    ]
    if run := records["unconfirmed_run"]:
        why = "the host takes that run's firewall and sshd changes back unless a new login confirms them"
        work.append(Change("access", "confirmation", run, "pending", "done", why, "guarded"))
    return work


def _hold_what_cannot_be_taken_back(host: Host, plan: Plan) -> None:
    """A reload also loads other people's edits, and reverting hostprep's own file does not unload those."""
    reloading = [change for change in plan.changes if "sshd" in change.reloads or change.key == "reload:sshd"]
    try:
        running = host.snapshot.get(sshd, None) if reloading else None
        unloaded = running["unloaded"] if running else []
    except UnreadableError as error:
        unloaded = [error.message]
    if unloaded:
        reason = f"a reload would also load what sshd has not read yet: {some_of(unloaded, 3)}"
        remedy = (
            "If you mean that, run `sudo systemctl reload ssh` there, check a new login, and repeat this."
        )
        plan.notes.append(Note("held", "sshd", reason, remedy, topic="access"))
        plan.changes = [change for change in plan.changes if change not in reloading]


def hold_what_cannot_be_confirmed(host: Host, plan: Plan) -> None:
    _hold_what_cannot_be_taken_back(host, plan)
    if not any(change.stage == "guarded" for change in plan.changes):
        return
    if not host.snapshot[system]["systemd"]:
        note = Note("not_applicable", "firewall and sshd", "without systemd nothing could undo a lockout")
    elif second_login.went_unconfirmed(host.snapshot, host.intent.run):
        note = second_login.NOT_CONFIRMED
    else:
        if second_login.needs_second_login(host):
            plan.notes.append(second_login.announcement(host))
        return
    plan.notes = [other for other in plan.notes if other.topic != "access" or other.kind != "warning"]
    plan.notes.append(replace(note, topic="access"))
    plan.changes = [change for change in plan.changes if change.stage != "guarded"]
