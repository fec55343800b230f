"""doctor's findings in a terminal: problems first, and whatever repeats folded."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from textwrap import fill

from hostprep.cli.terminal import say
from hostprep.node.checks.findings import Findings, Silenced, Verdict
from hostprep.wording import counted, some_of

STYLES = {"fail": "bold red", "warn": "yellow", "unknown": "magenta", "pass": "green", "skip": "dim"}
PROBLEMS = ("fail", "warn", "unknown")
_MOST_EVIDENCE = 10
_MOST_HOSTS = 12
_DETAILS = 10  # the indent


def severity(verdict: Verdict) -> int:
    return list(STYLES).index(verdict.status)


def worst(findings: Findings) -> str:
    return min(findings.values(), key=severity).status


def tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[status]} {status}" for status in STYLES if status in counts)


def show(by_host: dict[str, Findings]) -> None:
    if len(by_host) == 1:
        _show_one(*next(iter(by_host.items())))
    else:
        _show_many(by_host)


def _show_one(name: str, findings: Findings) -> None:
    say((name, "bold"), f": {tally(verdict.status for verdict in findings.values())}")
    skipped = []
    ranked = sorted(findings.items(), key=lambda item: severity(item[1]))
    for (check, verdict), following in zip(ranked, [*(each for _, each in ranked[1:]), None], strict=True):
        if verdict.status == "skip" and not (isinstance(verdict, Silenced) or check == "drift"):
            skipped.append(check)
            continue
        _headline(check, verdict)
        # One cause, such as a log that cannot be read, is told once for all the checks that it blinds.
        if (verdict.status in PROBLEMS and verdict != following) or check == "host.topology":
            _details(verdict.evidence, verdict.remedy)
    if skipped:
        say((f"{'skip':<8}nothing to look at here (--json says why):", "dim"), indent=2)
        say((fill(", ".join(skipped), 70), "dim"), indent=_DETAILS)


def _show_many(by_host: dict[str, Findings]) -> None:
    """Each problem once, with the hosts that have it."""
    problems: dict[tuple[int, str, str], dict[str, Verdict]] = {}
    for name, findings in by_host.items():
        for check, verdict in findings.items():
            if verdict.status in PROBLEMS:
                problems.setdefault((severity(verdict), check, verdict.summary), {})[name] = verdict
    ranked = sorted(problems.items())
    for ((_, check, _), verdicts), following in zip_longest(ranked, (each for _, each in ranked[1:])):
        first = next(iter(verdicts.values()))
        _headline(check, first)
        if verdicts == following:
            continue
        say(("on ", "bold"), (some_of(list(verdicts), _MOST_HOSTS), "bold"), indent=_DETAILS)
        evidence = first.evidence
        if any(verdict.evidence != evidence for verdict in verdicts.values()):
            evidence = [f"{name}: {line}" for name, verdict in verdicts.items() for line in verdict.evidence]
        _details(evidence, first.remedy)
    for status, style in STYLES.items():
        if names := [name for name, findings in by_host.items() if worst(findings) == status]:
            told = "with no problem" if status not in PROBLEMS else f"with {status} at worst"
            say((f"{counted(len(names), 'host')} {told}: ", style), some_of(names, _MOST_HOSTS))
    silenced = {check for found in by_host.values() for check, v in found.items() if isinstance(v, Silenced)}
    if silenced:
        say((f"silenced: {', '.join(sorted(silenced))}", "dim"))


def _headline(check: str, verdict: Verdict) -> None:
    say((f"{verdict.status:<8}", STYLES[verdict.status]), f"{check:<17} {verdict.summary}", indent=2, hang=8)


def _details(evidence: list[str], remedy: str) -> None:
    for line in evidence[:_MOST_EVIDENCE]:
        say((line, "dim"), indent=_DETAILS)
    if len(evidence) > _MOST_EVIDENCE:
        say((f"and {len(evidence) - _MOST_EVIDENCE} more lines, which --json has", "dim"), indent=_DETAILS)
    if remedy:
        say(("fix: ", "bold"), remedy, indent=_DETAILS)
