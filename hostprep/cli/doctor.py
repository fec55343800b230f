"""`doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import Exit, leave
from hostprep.cli.options import Hosts, Json, Only, chosen_parts, on_hosts
from hostprep.cli.terminal import print_error, print_json
from hostprep.errors import InputError

if TYPE_CHECKING:
    from hostprep.node.checks.findings import Findings


@on_hosts
def doctor(
    hosts: Hosts,
    more_sources: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    sources: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="FILE...", help="Judge logs, tools' outputs or snapshots, not hosts."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 for a warn or unknown as well.")
    ] = False,
    save_to: Annotated[
        Path | None, typer.Option("--save", metavar="DIR", help="Save each host's snapshot, for --from.")
    ] = None,
    page: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write the findings as one page as well.")
    ] = None,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Find what is sick, here or on an inventory. Changes nothing; here it needs neither root nor Ansible."""
    from hostprep.cli import findings_page, findings_text
    from hostprep.doctor.hosts import check_fleet, check_this_machine
    from hostprep.node.system.machine import Machine

    if more_sources and not sources:
        raise InputError(f"doctor takes no argument such as {more_sources[0]}", "Give a file with --from.")
    if sources and (hosts.inventory or hosts.local or hosts.limit or save_to or only):
        raise InputError("--from excludes -i, --local, --limit, --save and --only", "It contacts no host.")
    settings, parts = hosts.settings(), chosen_parts(only)
    report = _print_json if as_json else findings_text.show
    unreachable: set[str] = set()
    errors: list[InputError] = []
    if sources:
        from hostprep.doctor.sent_files import check_files

        examined, errors = check_files([*sources, *(more_sources or ())], settings)
        if len(errors) == len(examined) == 1:
            raise errors[0]
        report(examined)
    elif hosts.inventory:
        with hosts.reach("doctor", settings) as fleet:
            report(examined := check_fleet(fleet, parts, save_to))
            unreachable = {name for name, failure in fleet.failures.items() if failure.unreachable}
            unreachable &= examined.keys()
    else:
        report(examined := check_this_machine(settings, parts, Machine(), save_to))
    if page:
        findings_page.write(page, examined)
    for error in errors:
        print_error(error.message, error.remedy if error is errors[-1] else "")
    found = {
        verdict.status
        for name, findings in examined.items()
        for check, verdict in findings.items()
        if not (check == "host.access" and name in unreachable)
    }
    is_sick = found & set(findings_text.PROBLEMS if strict else ["fail"])
    if errors and "fail" not in found:
        raise typer.Exit(Exit.BAD_INPUT)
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
