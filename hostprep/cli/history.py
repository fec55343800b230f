"""`history` and `rollback`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hostprep.cli.exits import Exit, leave
from hostprep.cli.options import Hosts, Json, Yes, on_hosts
from hostprep.cli.terminal import confirmed, err, is_interactive, out, print_json, say
from hostprep.wording import some_of

if TYPE_CHECKING:
    from hostprep.node.writer.journal import JournalRun


@on_hosts
def history(
    hosts: Hosts,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many runs of each host to show.")] = 20,
    as_json: Json = False,
) -> None:
    """List the runs that changed the hosts, newest first, with their changes."""
    from hostprep.cli.host_reports import failure_json, print_failures
    from hostprep.provision.history import read_journals

    with hosts.reach("history", hosts.settings()) as fleet:
        journals = read_journals(fleet)
        if as_json:
            listed = [
                {
                    "name": name,
                    "runs": _runs_json(journals.get(name, []))[:last],
                    "error": failure_json(fleet.failures.get(name)),
                }
                for name in fleet.selected
            ]
            print_json(hosts=listed)
        else:
            _print_history(journals, last)
            print_failures(fleet.failures, out)
    leave([failure.status for failure in fleet.failures.values()])


def _runs_json(runs: list["JournalRun"]) -> list[dict[str, Any]]:
    from hostprep.cli.reports import change_json
    from hostprep.provision.history import changes_of, outcomes

    told = outcomes(runs)
    return [
        {
            "id": run["id"],
            "command": run["command"],
            "operator": run["operator"],
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(run["started"])),
            "outcome": told[run["number"]],
            "undoes": run["undoes"],
            "changes": [change_json(change) for change in changes_of(run)],
        }
        for run in reversed(runs)
    ]


def _print_history(journals: dict[str, list["JournalRun"]], last: int) -> None:
    from hostprep.cli.reports import print_changes
    from hostprep.provision.history import changes_of, outcomes

    folded: dict[tuple[str, str, str], tuple[JournalRun, list[str]]] = {}
    for name, runs in journals.items():
        told = outcomes(runs)
        for run in runs[-last:]:
            folded.setdefault((run["id"], told[run["number"]], repr(changes_of(run))), (run, []))[1].append(
                name
            )
    for (identity, outcome, _), (run, names) in sorted(
        folded.items(), key=lambda item: item[0][0], reverse=True
    ):
        command = " of ".join([run["command"], *filter(None, [some_of(run["undoes"])])])
        say((identity, "bold"), f"  {command} by {run['operator']} on {some_of(names, 12)}: {outcome}")
        print_changes(changes_of(run), out, with_diffs=False)
    if untouched := [name for name, runs in journals.items() if not runs]:
        say(f"No run has changed {some_of(untouched, 12)}.")


@on_hosts
def rollback(
    hosts: Hosts,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="RUN", help="Undo every apply after this run; 'start' undoes them all. Default: the last."
        ),
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Put files, kernel values, units and firewall rules back. Packages, users, jobs and data stay."""
    from hostprep.cli.reports import print_outcome, print_plan, print_reports_json
    from hostprep.jobs.rollback import spare_jobs
    from hostprep.provision.history import Rollback

    with hosts.reach("rollback", hosts.settings()) as fleet:
        work = Rollback.plan(fleet, to, spare_jobs)
        reports = list(work.reports.values())
        undone = sorted({run["id"] for runs in work.runs.values() for run in runs})
        shown = [note for report in reports for note in report.notes]
        console = err if as_json else out
        if not work.has_work:
            say("There is no run to roll back.", to=console)
        elif not as_json or (is_interactive() and not yes):
            say((f"Rolling back {some_of(undone) or 'what an interrupted run left'}.\n", "bold"), to=console)
            print_plan([report for report in reports if not report.failure], console)
        if work.has_work and not (yes or confirmed("Roll back?")):
            say("Nothing was changed.", to=err)
            raise typer.Exit(Exit.PENDING)
        work.apply()
        if as_json:
            print_reports_json(reports, planned=False, run=fleet.invocation.id, undoes=undone)
        elif work.has_work or fleet.failures:
            print_outcome(reports, shown)
    leave({report.status for report in reports})
