"""The plan's difference, told as findings: there is no second list of expected values."""

from collections.abc import Sequence

from hostprep.errors import HostprepError, InputError
from hostprep.fleet.support import SUPPORTED, why_unsupported
from hostprep.node.checks.findings import Findings, Verdict
from hostprep.node.probe.system import system
from hostprep.provision.describe import diff, one_line
from hostprep.provision.host import Host, Part
from hostprep.provision.planner import compare, finish_earlier_runs, hold_what_cannot_be_confirmed
from hostprep.provision.resources import Note, Plan
from hostprep.wording import counted

_MOST_DIFF_LINES = 6


def drift(host: Host, parts: Sequence[Part], apply_command: str) -> Findings:
    """A finding for each topic."""
    try:
        if problem := why_unsupported(host.snapshot[system]):
            return {"drift": Verdict("skip", problem, [], SUPPORTED)}
    except HostprepError as error:
        return {"drift": Verdict("skip", error.message, [], error.remedy)}
    findings = {}
    for topic in dict.fromkeys(part.topic for part in parts):
        try:
            plan = compare(host, [part for part in parts if part.topic == topic])
            if not host.snapshot[system]["systemd"]:
                hold_what_cannot_be_confirmed(host, plan)
            verdict = _verdict(plan, apply_command)
        except InputError as error:
            verdict = Verdict("unknown", "there is no plan to compare with", [error.message], error.remedy)
        findings[f"drift.{topic}"] = verdict
    leftovers = Plan()
    finish_earlier_runs(host, leftovers)
    is_tidy = not (leftovers.changes or leftovers.notes)
    findings["drift.unfinished"] = (
        Verdict("pass", "no run left work behind") if is_tidy else _verdict(leftovers, apply_command)
    )
    return findings


def _verdict(plan: Plan, apply_command: str) -> Verdict:
    def notes(*kinds: str) -> list[Note]:
        return [note for note in plan.notes if note.kind in kinds]

    differences = []
    plan.changes = [change for change in plan.changes if change.kind != "refresh"]
    for change in plan.changes:
        edited = [f"  {line}" for line in diff(change) if line[0] in "+-"] if change.before else []
        differences += [one_line(change), *edited[:_MOST_DIFF_LINES]]
    if errors := notes("error"):
        return Verdict("fail", "the plan cannot be met", _told(errors) + differences, errors[0].remedy)
    if plan.changes:
        summary = f"{counted(len(plan.changes), 'difference')} from the plan"
        return Verdict("warn", summary, differences + _told(notes("unknown")), apply_command)
    if unknown := notes("unknown"):
        return Verdict("unknown", "could not be compared with the plan", _told(unknown), unknown[0].remedy)
    if doubts := notes("reboot", "waiting", "overridden", "warning"):
        return Verdict("warn", "as planned, with something to look at", _told(doubts), doubts[0].remedy)
    left_out = _told(notes("not_applicable", "held", "deferred"))
    if not plan.compared:
        return Verdict("skip", "nothing to compare here", left_out)
    return Verdict("pass", f"{counted(plan.compared, 'setting')} as planned", left_out)


def _told(notes: list[Note]) -> list[str]:
    return [f"{note.subject}: {note.reason}" for note in notes]
