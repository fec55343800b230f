"""Plans and their outcomes, for people and as JSON. What several hosts have in common is said once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from rich.console import Console

from hostprep.cli.host_reports import failure_json, print_failures
from hostprep.cli.options import all_topics
from hostprep.cli.terminal import out, print_json, say
from hostprep.protocol.changes import REBOOT, Change
from hostprep.provision import describe
from hostprep.provision.reports import HostReport
from hostprep.provision.resources import Note
from hostprep.wording import counted, some_of

_NOTE_STYLES = {
    "error": "red",
    "unknown": "red",
    "chosen": "dim",
    "warning": "yellow",
    "overridden": "yellow",
    "held": "yellow",
    "waiting": "yellow",
    "reboot": "yellow",
}
_STATUS_STYLES = {
    "failed": "red",
    "unreachable": "red",
    "changed": "green",
    "skipped": "yellow",
    "pending": "yellow",
}
_DIFF_STYLES = {"+": "green", "-": "red"}
_NOTE_FIELDS = ("kind", "subject", "reason", "remedy", "topic")
_MOST_ALIKE = 4
_MOST_LINES_OF_A_WHOLE_FILE = 100


@dataclass
class _Shared:
    changes: list[Change] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


def _fold(reports: Sequence[HostReport], with_changes: bool = True) -> dict[tuple[str, ...], _Shared]:
    """Each change and note under the hosts that have it, the widest group first."""
    holders: dict[str, tuple[Change | Note, list[str]]] = {}
    for report in reports:
        for item in (*(report.plan.changes if with_changes else ()), *report.notes):
            holders.setdefault(repr(item), (item, []))[1].append(report.name)
    groups: dict[tuple[str, ...], _Shared] = {}
    for item, names in sorted(holders.values(), key=lambda held: -len(held[1])):
        shared = groups.setdefault(tuple(dict.fromkeys(names)), _Shared())
        shared.changes.append(item) if isinstance(item, Change) else shared.notes.append(item)
    return groups


def print_plan(reports: Sequence[HostReport], to: Console, with_diffs: bool = True) -> None:
    for names, shared in _fold(reports).items():
        say((some_of(names, 12), "bold"), to=to)
        topics: dict[str, dict[str, list[Change]]] = {topic: {} for topic in all_topics()}
        for change in shared.changes:
            topics.setdefault(change.topic, {}).setdefault(change.why, []).append(change)
        for topic, reasons in topics.items():
            if reasons:
                say((topic, "bold cyan"), indent=2, to=to)
            for why, changes in reasons.items():
                say((f"# {why}", "dim"), indent=4, to=to)
                print_changes(changes, to, with_diffs)
        _print_notes(shared.notes, to)
        say(to=to)
    print_failures({report.name: report.failure for report in reports if report.failure}, to)

    planned = [change for report in reports for change in report.plan.changes]
    if planned:
        hosts = sum(bool(report.plan.changes) for report in reports)
        say((f"{counted(len(planned), 'change')} on {counted(hosts, 'host')}.", "bold"), to=to)
        needs = list(dict.fromkeys(need for change in planned for need in describe.needs(change)))
        if others := [need for need in needs if need != REBOOT]:
            say(f"Takes effect with: {', '.join(others)}.", to=to)
    if rebooting := [report.name for report in reports if report.needs_reboot]:
        say((f"A reboot is needed on {some_of(rebooting, 12)}.", "yellow"), to=to)
    elif planned:
        say("No reboot is needed.", to=to)
    if idle := [report.name for report in reports if report.status == "unchanged"]:
        say((f"Nothing to change on {some_of(idle, 12)}.", "green"), to=to)


def print_changes(changes: Sequence[Change], to: Console, with_diffs: bool) -> None:
    for (kind, transition, _), group in groupby(changes, _likeness):
        alike = list(group)
        if kind == "package":
            _print_packages(alike, to)
        elif kind == "sysfs" and len(alike) > _MOST_ALIKE:
            say(
                f"{_pattern([change.name for change in alike])} ({len(alike)}): {transition}", indent=4, to=to
            )
        else:
            for change in alike:
                needs = f"  ({', '.join(describe.needs(change))})" if describe.needs(change) else ""
                say(describe.one_line(change), (needs, "dim"), indent=4, to=to)
                for line in _diff(change) if with_diffs or kind == "volume" else ():
                    say((line, _DIFF_STYLES.get(line[0], "dim")), indent=6, to=to)


def _diff(change: Change) -> list[str]:
    """A program that comes or goes whole would push the rest of the plan off the screen."""
    lines = describe.diff(change)
    is_whole = change.kind == "file" and None in (change.before, change.after)
    if is_whole and len(lines) > _MOST_LINES_OF_A_WHOLE_FILE:
        return [*lines[:3], f" ... and {len(lines) - 3} more lines, which --json shows"]
    return lines


def _print_packages(alike: list[Change], to: Console) -> None:
    before, after, names = alike[0].before, alike[0].after, ", ".join(change.name for change in alike)
    if after is None:
        say("remove ", names, indent=4, to=to)
    elif before is None:
        say("install ", names, ("" if after == "installed" else f" ({after})", "dim"), indent=4, to=to)
    else:
        say(f"{names}: {before} -> {'the newest' if after == 'installed' else after}", indent=4, to=to)


def _likeness(change: Change) -> tuple[str, str, int]:
    return change.kind, describe.transition(change), change.name.count("/")


def _pattern(paths: list[str]) -> str:
    steps = zip(*(path.split("/") for path in paths), strict=False)
    return "/".join(alike[0] if len(set(alike)) == 1 else "*" for alike in steps)


def _print_notes(notes: Iterable[Note], to: Console) -> None:
    subjects: dict[tuple[str, str, str], list[str]] = {}
    for note in notes:
        subjects.setdefault((note.kind, note.reason, note.remedy), []).append(note.subject)
    for (kind, reason, remedy), alike in subjects.items():
        heading = (f"{kind.replace('_', ' ')}: ", _NOTE_STYLES.get(kind, "dim"))
        say(heading, f"{', '.join(alike)}: {reason}", indent=2, to=to)
        if remedy:
            say((remedy, "dim"), indent=4, to=to)


def print_notes(reports: Sequence[HostReport], to: Console, wanted: Callable[[Note], bool]) -> None:
    for names, shared in _fold(reports, with_changes=False).items():
        if notes := list(filter(wanted, shared.notes)):
            say((some_of(names, 12), "bold"), to=to)
            _print_notes(notes, to)


def print_outcome(reports: Sequence[HostReport], shown: Sequence[Note]) -> None:
    """`shown` are the notes of the plan above; only those that leave a host unfinished are repeated."""
    print_notes(reports, out, lambda note: note.is_failure or note.is_pending or note not in shown)
    print_failures({report.name: report.failure for report in reports if report.failure}, out)

    outcomes: dict[tuple[str, str], list[str]] = {}
    for report in reports:
        made, left = len(report.made), len(report.not_made)
        counts = [f"{counted(made, 'change')} made"] if made else []
        if left:
            counts.append(f"{left} not made")
        if report.status == "pending" and report.needs_reboot:
            counts.append("a reboot is needed")
        text = {"unchanged": "nothing to change", "changed": f"{counted(made, 'change')} made and verified"}
        detail = text.get(report.status) or ", ".join([report.status, *counts])
        outcomes.setdefault((report.status, detail), []).append(report.name)
    for (status, detail), holders in outcomes.items():
        say((some_of(holders, 12), "bold"), ": ", (detail, _STATUS_STYLES.get(status, "")))
    if any(report.status == "pending" and report.needs_reboot for report in reports):
        say("Reboot and apply again, or let `hostprep apply --reboot` do both.")


def change_json(change: Change) -> dict[str, object]:
    fields = {name: getattr(change, name) for name in ("topic", "kind", "name", "before", "after", "why")}
    states = {name: describe.shown(change, fields[name]) for name in ("before", "after")}
    return fields | states | {"needs": describe.needs(change)}


def print_reports_json(reports: Sequence[HostReport], planned: bool, **more: object) -> None:
    """`changes` are those to make in a plan, and those that were made afterwards."""
    hosts = [
        {
            "name": report.name,
            "status": report.status,
            "needs_reboot": report.needs_reboot,
            "changes": [change_json(change) for change in (report.plan.changes if planned else report.made)],
            **({} if planned else {"not_made": [change_json(change) for change in report.not_made]}),
            "notes": [{name: getattr(note, name) for name in _NOTE_FIELDS} for note in report.notes],
            "error": failure_json(report.failure),
        }
        for report in reports
    ]
    print_json(**more, hosts=hosts)
