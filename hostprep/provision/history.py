"""The hosts' journals: listing runs, and taking them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hostprep.config.textfile import did_you_mean
from hostprep.errors import HostprepError, InputError, UnreachableError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet
from hostprep.node.probe.records import journal
from hostprep.node.writer.journal import Entry, JournalRun
from hostprep.node.writer.kinds import WRITABLE
from hostprep.node.writer.undo import is_same, reverse
from hostprep.protocol.changes import Change
from hostprep.protocol.snapshot import ProbeRequest, Snapshot
from hostprep.provision import second_login
from hostprep.provision.host import Host, hosts_of
from hostprep.provision.host_plans import host_plan_for
from hostprep.provision.planner import hold_what_cannot_be_confirmed, unfinished_work
from hostprep.provision.reports import HostReport
from hostprep.provision.resources import Note, Plan
from hostprep.provision.running_work import spare_running_work
from hostprep.provision.source_conflicts import keep_sources_readable
from hostprep.provision.topics import scratch
from hostprep.provision.topics.shared.in_use import spare_users_of_nfs
from hostprep.wording import some_of

# For --to: before the first run that the journal still has.
START = "start"

# Lets whoever runs work on a host amend the plan that takes these changes back.
Amend = Callable[[Host, Plan, list[Change]], None]


def read_journals(fleet: Fleet) -> dict[str, list[JournalRun]]:
    fleet.probe(fleet.selected, lambda _: ProbeRequest(journal=True))
    journals = {}
    for name, snapshot in fleet.snapshots.items():
        try:
            journals[name] = snapshot[journal]
        except HostprepError as error:
            fleet.failures[name] = HostFailure.of(error)
    return journals


def undone_numbers(runs: Sequence[JournalRun]) -> set[int]:
    """By number, since a saved plan can be run again, under the same id, after it was rolled back."""
    rollbacks = [run for run in runs if run["outcome"] == "done" and run["undoes"]]
    return {
        run["number"]
        for run in runs
        if any(later["number"] > run["number"] and run["id"] in later["undoes"] for later in rollbacks)
    }


def outcomes(runs: Sequence[JournalRun]) -> dict[int, str]:
    undone = undone_numbers(runs)
    return {run["number"]: "rolled back" if run["number"] in undone else run["outcome"] for run in runs}


def changes_of(run: JournalRun) -> list[Change]:
    return [Change(**entry["change"]) for entry in run["entries"]]


def _has_left_something(run: JournalRun) -> bool:
    stages = {entry["change"]["stage"] for entry in run["entries"]}
    return run["command"] == "apply" and bool(
        stages - {"guarded"} if run["outcome"] == "reverted" else stages
    )


def _require_last_rollback_whole(fleet: Fleet, journals: dict[str, list[JournalRun]]) -> None:
    """Repeating a rollback that missed a host must finish it, not take a further run from the others."""
    newest = max((runs[-1] for runs in journals.values() if runs), key=lambda run: run["id"], default=None)
    if fleet.failures and newest and newest["command"] == "rollback" and newest["outcome"] == "done":
        raise UnreachableError(
            f"{some_of(list(fleet.failures))} did not answer, and may have missed the last rollback",
            "Nothing was changed. Repeat this once it answers. To go further back now, use --to or --limit.",
        )


def runs_to_undo(journals: dict[str, list[JournalRun]], to: str | None) -> dict[str, list[JournalRun]]:
    standing = {}
    for name, runs in journals.items():
        undone = undone_numbers(runs)
        standing[name] = [run for run in runs if _has_left_something(run) and run["number"] not in undone]
    if to is None:
        # One run, on the hosts that it reached; not each host's own last one.
        last = max((runs[-1]["id"] for runs in standing.values() if runs), default=None)
        return {name: [run for run in runs if run["id"] == last] for name, runs in standing.items()}
    known = sorted({run["id"] for runs in journals.values() for run in runs})
    if to != START and to not in known:
        raise InputError(
            f"no host has a run {to!r}", did_you_mean(to, [*known, START]) or "`hostprep history` lists them."
        )
    return {name: _after(journals[name], runs, to) for name, runs in standing.items()}


def _after(every_run: list[JournalRun], standing: list[JournalRun], to: str) -> list[JournalRun]:
    # The host's own order where it has the run: controllers' clocks may disagree.
    number = max((run["number"] for run in every_run if run["id"] == to), default=None)
    if number is not None:
        return [run for run in standing if run["number"] > number]
    return [run for run in standing if to == START or run["id"] > to]


@dataclass
class Rollback:
    fleet: Fleet
    runs: dict[str, list[JournalRun]]
    reports: dict[str, HostReport]

    @classmethod
    def plan(cls, fleet: Fleet, to: str | None, amend: Amend) -> "Rollback":
        journals = read_journals(fleet)
        if to is None:
            _require_last_rollback_whole(fleet, journals)
        runs = runs_to_undo(journals, to) if journals else {}
        reports = {name: HostReport(name, failure=fleet.failures.get(name)) for name in fleet.selected}
        for name, host in hosts_of(fleet).items():
            if name in runs:
                try:
                    is_pruned = to == START and bool(journals[name]) and journals[name][0]["number"] > 1
                    reports[name].plan = plan_undo(host, runs[name], is_pruned, amend)
                except HostprepError as error:
                    reports[name].failure = HostFailure.of(error)
        return cls(fleet, runs, reports)

    @property
    def has_work(self) -> bool:
        return any(self.runs.values()) or any(report.plan.changes for report in self.reports.values())

    def apply(self) -> None:
        hosts, host_plans = hosts_of(self.fleet), {}
        for name, report in self.reports.items():
            if not report.failure and (self.runs[name] or report.plan.changes):
                # A run with a part held back stays standing, for a rollback that can finish it.
                is_whole = not any(note.kind in ("held", "waiting") for note in report.notes)
                undoes = [run["id"] for run in self.runs[name] if is_whole]
                host_plans[name] = host_plan_for(self.fleet, hosts[name], report.plan, undoes)
        if not host_plans:
            return
        begun = self.fleet.carry_out(host_plans, {})
        self.fleet.probe(host_plans, lambda _: ProbeRequest(journal=True))
        for name in host_plans:
            self.reports[name].failure = self.fleet.failures.get(name)
            if name in begun:
                self._verify(self.reports[name], self.fleet.snapshots[name])

    def _verify(self, report: HostReport, snapshot: Snapshot) -> None:
        planned, report.plan.changes = report.plan.changes, []
        report.taken_back = second_login.taken_back(planned, snapshot, self.fleet.invocation.id)
        if report.taken_back:
            report.notes.append(second_login.NOT_CONFIRMED)
        report.plan.notes = [note for note in report.notes if not second_login.is_announcement(note)]
        for change in (change for change in planned if change not in report.taken_back):
            if change.kind not in WRITABLE:
                (report.plan.changes if report.failure else report.made).append(change)
            elif is_same(change, snapshot.state_of(change.key), change.after):
                report.made.append(change)
            elif change.kind == "directory" and change.after is None and not report.failure:
                report.notes.append(Note("not_undone", change.name, "it holds data", topic=change.topic))
            else:
                report.plan.changes.append(change)
        if report.plan.changes and not report.failure:
            left = some_of([change.name for change in report.plan.changes])
            report.failure = HostFailure(f"not restored: {left}", "Something else may be setting it.")


def plan_undo(host: Host, runs: Sequence[JournalRun], is_pruned: bool, amend: Amend) -> Plan:
    entries = [entry for run in runs for entry in run["entries"]]
    undo = reverse(
        [entry for entry in entries if _is_undone(entry)], host.snapshot.state_of, "as it was before"
    )
    plan = Plan(undo.changes, forget=undo.forget)
    keep_sources_readable(host, plan)
    plan.changes += unfinished_work(host, plan.changes)
    for change, reason in undo.left:
        plan.notes.append(
            Note("not_undone", change.name, f"{reason}, so it is left as it is", topic=change.topic)
        )
    plan.notes += _not_undone([Change(**entry["change"]) for entry in entries if not _is_undone(entry)])
    amend(host, plan, [Change(**entry["change"]) for entry in entries])
    if is_pruned:
        plan.notes.append(Note("not_undone", "older runs", "the journal has dropped them to stay small"))
    hold_what_cannot_be_confirmed(host, plan)
    spare_users_of_nfs(host, plan)
    spare_running_work(host, plan)
    return plan


def _is_undone(entry: Entry) -> bool:
    change = Change(**entry["change"])
    return change.kind in WRITABLE and not change.is_workload and change.part != scratch.PART.name


def _not_undone(changes: Sequence[Change]) -> list[Note]:
    def names(kind: str) -> list[str]:
        return list(dict.fromkeys(change.name for change in changes if change.kind == kind))

    kept = [
        ("packages", names("package"), "`apt-get remove` takes them away."),
        ("users", names("user"), "`userdel` takes a user away."),
        (
            "the scratch volume",
            [f"it stays at {point}, with its data" for point in names("fstab_entry")],
            "To be rid of it, unmount it and delete its line in /etc/fstab.",
        ),
    ]
    return [Note("not_undone", what, ", ".join(found), how) for what, found, how in kept if found]
