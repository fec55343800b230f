"""`plan` and `apply`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import Exit, leave
from hostprep.cli.options import Hosts, Json, Only, Yes, chosen_parts, on_hosts
from hostprep.cli.terminal import confirmed, err, is_interactive, out, say

if TYPE_CHECKING:
    from hostprep.fleet.converge import Convergence


@contextmanager
def _planned(hosts: Hosts, only: list[str] | None) -> Iterator["Convergence"]:
    from hostprep.fleet.converge import Convergence
    from hostprep.fleet.placement import deployment_of

    settings, parts = hosts.settings(), chosen_parts(only)
    jobs = settings.jobs() if any(part.topic == "job" for part in parts) else []
    # A saved plan is an apply too, once it is run.
    with hosts.reach("apply", settings) as fleet:
        work = Convergence(fleet, parts, [deployment_of(fleet, job, "apply") for job in jobs])
        work.look()
        yield work


@on_hosts
def plan(
    hosts: Hosts,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 3 if there is anything to change.")
    ] = False,
    save_to: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Save the plan, for plain ansible-playbook.")
    ] = None,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Show what apply would change, and why. Changes nothing."""
    from hostprep.cli.reports import print_plan, print_reports_json
    from hostprep.fleet.plan_folder import require_room_for_plan

    if save_to:
        require_room_for_plan(save_to)
    with _planned(hosts, only) as work:
        reports = list(work.reports.values())
        if save_to:
            work.save(save_to)
        if as_json:
            print_reports_json(reports, planned=True)
        else:
            print_plan(reports, out)
        if save_to:
            inventory = " ".join(f"-i {source}" for source in hosts.inventory or ["localhost, -c local"])
            say(f"Saved. To run it: ansible-playbook {inventory} {save_to / 'apply.yml'}", to=err, wrap=False)
    pending = {"pending"} if check and any(report.plan.changes for report in reports) else set()
    leave({report.status for report in reports} - {"pending"} | pending)


@on_hosts
def apply(
    hosts: Hosts,
    yes: Yes = False,
    serial: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="N hosts at a time, stopping after a batch that fails."),
    ] = None,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Prepare the hosts, check the result, and start the jobs in hostprep.yaml."""
    from hostprep.cli.reports import print_outcome, print_plan, print_reports_json

    with _planned(hosts, only) as work:
        reports = list(work.reports.values())
        work.require_secrets()
        noted = {report.name: list(report.notes) for report in reports}
        has_changes = any(report.plan.changes for report in reports)
        if has_changes and (not as_json or (is_interactive() and not yes)):
            print_plan(reports, err if as_json else out, with_diffs=is_interactive() and not yes)
        if has_changes and not (yes or confirmed("Apply these changes?")):
            say("Nothing was changed.", to=err)
            raise typer.Exit(Exit.PENDING)
        work.apply(serial)
        if as_json:
            # What the firewall was about to cut off is still worth knowing once it has.
            for report in reports:
                report.notes.extend(
                    note for note in noted[report.name] if note.kind == "warning" and note not in report.notes
                )
            print_reports_json(reports, planned=False, run=work.fleet.run.id)
        else:
            print_outcome(reports, [note for notes in noted.values() for note in notes if has_changes])
    leave({report.status for report in reports})
