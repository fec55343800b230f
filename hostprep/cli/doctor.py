"""`doctor`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.options import Hosts, Json, Only, chosen_parts, on_hosts
from hostprep.cli.terminal import print_json, say
from hostprep.node.wording import some_of

if TYPE_CHECKING:
    from hostprep.checks.findings import Findings

_STYLES = {"fail": "bold red", "warn": "yellow", "unknown": "magenta", "pass": "green", "skip": "dim"}
_PROBLEMS = ("fail", "warn", "unknown")
_MOST_EVIDENCE = 10


@on_hosts
def doctor(
    hosts: Hosts,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 for a warn or unknown as well.")
    ] = False,
    save_to: Annotated[
        Path | None, typer.Option("--save", metavar="DIR", help="Save each host's snapshot, for plan --from.")
    ] = None,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Find what is sick, here or on an inventory. Changes nothing; here it needs neither root nor Ansible."""
    from hostprep.fleet.examination import examine_fleet, examine_this_machine
    from hostprep.node.machine import Machine

    settings, parts = hosts.settings(), chosen_parts(only)
    report = _print_json if as_json else _print
    unreachable = set()
    if hosts.inventory:
        with hosts.reach("doctor", settings) as fleet:
            report(examined := examine_fleet(fleet, parts, save_to))
            unreachable = {
                name for name in examined if name in fleet.failures and fleet.failures[name].unreachable
            }
    else:
        report(examined := examine_this_machine(settings, parts, Machine(), save_to))
    found = {
        v.status for name, findings in examined.items() if name not in unreachable for v in findings.values()
    }
    is_sick = found & set(_PROBLEMS if strict else ["fail"])
    leave(["failed"] if is_sick else ["unreachable"] if unreachable else [])


def _print_json(examined: dict[str, "Findings"]) -> None:
    print_json(
        hosts=[
            {
                "name": name,
                "findings": [{"id": check, **asdict(verdict)} for check, verdict in findings.items()],
            }
            for name, findings in examined.items()
        ]
    )


def _print(examined: dict[str, "Findings"]) -> None:
    """Problems first. Hosts with the same ones are folded, and only a lone host lists what passed."""
    groups: dict[str, list[str]] = {}
    for name, findings in examined.items():
        problems = {check: verdict for check, verdict in findings.items() if verdict.status in _PROBLEMS}
        groups.setdefault(repr(problems) + _tally(findings), []).append(name)

    def severity(names: list[str]) -> int:
        return min(list(_STYLES).index(verdict.status) for verdict in examined[names[0]].values())

    for names in sorted(groups.values(), key=severity):
        findings = examined[names[0]]
        say((some_of(names, 12), "bold"), f": {_tally(findings)}")
        for check, verdict in sorted(findings.items(), key=lambda item: list(_STYLES).index(item[1].status)):
            is_problem = verdict.status in _PROBLEMS
            if is_problem or len(examined) == 1:
                say(
                    (f"{verdict.status:<8}", _STYLES[verdict.status]),
                    f"{check:<17} {verdict.summary}",
                    indent=2,
                )
            if is_problem:
                _print_details(verdict.evidence, verdict.remedy)


def _print_details(evidence: list[str], remedy: str) -> None:
    for line in evidence[:_MOST_EVIDENCE]:
        say((line, "dim"), indent=10)
    if len(evidence) > _MOST_EVIDENCE:
        say((f"and {len(evidence) - _MOST_EVIDENCE} more lines, which --json has", "dim"), indent=10)
    if remedy:
        say(("mend: ", "bold"), remedy, indent=10)


def _tally(findings: "Findings") -> str:
    counts: Counter[str] = Counter(verdict.status for verdict in findings.values())
    return ", ".join(f"{counts[status]} {status}" for status in _STYLES if status in counts)
