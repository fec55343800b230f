"""`plan` and `apply`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import Exit, leave
from hostprep.cli.options import Hosts, Json, Only, Yes, chosen_parts, on_hosts
from hostprep.cli.terminal import confirmed, err, is_interactive, out, say
from hostprep.errors import InputError
from hostprep.wording import counted

if TYPE_CHECKING:
    from hostprep.fleet.fleet import Fleet
    from hostprep.jobs.convergence import JobConvergence
    from hostprep.provision.reports import HostReport

Upgrade = Annotated[
    bool,
    typer.Option("--upgrade", help="Upgrade every package; kernel, driver and Fabric Manager move together."),
]


@contextmanager
def _fleet(hosts: Hosts, snapshots: list[Path] | None = None) -> Iterator["Fleet"]:
    from hostprep.fleet.invocation import new_invocation
    from hostprep.fleet.saved import SavedFleet

    if not snapshots:
        # A saved plan is an apply too, once it is run.
        with hosts.reach("apply", hosts.settings()) as fleet:
            yield fleet
    elif hosts.inventory or hosts.local or hosts.limit:
        raise InputError("--from stands for the hosts", "Leave out -i, --local and --limit.")
    else:
        with new_invocation("apply") as run:
            try:
                yield SavedFleet(snapshots, hosts.settings(), run)
            except (KeyError, TypeError) as error:
                raise InputError(f"a snapshot is incomplete ({error!r})", "Save it again.") from error


def _look(fleet: "Fleet", only: list[str] | None, upgrade: bool, **allowed: bool) -> "JobConvergence":
    from hostprep.jobs.convergence import JobConvergence
    from hostprep.jobs.file.loading import listed_jobs
    from hostprep.jobs.placement import deployment_of
    from hostprep.jobs.targets.systemd.starting import STARTED_JOBS
    from hostprep.provision.topics import upgrade as upgrade_topic
    from hostprep.provision.topics.driver import next_boot

    parts = chosen_parts(only)
    jobs = listed_jobs(fleet.settings) if STARTED_JOBS in parts else []
    # What a flag entails is planned whatever --only says.
    if upgrade:
        parts.append(upgrade_topic.PART)
    if upgrade or allowed.get("reboot"):
        parts.append(next_boot.PART)
    if allowed.get("pause_jobs"):
        parts.append(STARTED_JOBS)
    parts = list(dict.fromkeys(parts))
    work = JobConvergence(fleet, parts, [deployment_of(fleet, job, "apply") for job in jobs], **allowed)
    work.look()
    return work


@on_hosts
def plan(
    hosts: Hosts,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 3 if there is anything to change.")
    ] = False,
    save_to: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Save the plan, for plain ansible-playbook.")
    ] = None,
    snapshots: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="SNAPSHOT", help="Plan from a file or folder of doctor --save."),
    ] = None,
    upgrade: Upgrade = False,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Show what apply would change, and why. Changes nothing."""
    from hostprep.cli.reports import print_plan, print_reports_json
    from hostprep.fleet.transport.plan_folder import require_plan_folder

    if save_to:
        require_plan_folder(save_to)
    if snapshots and upgrade:
        raise InputError("a snapshot does not hold what an upgrade would do", "Use --upgrade with -i.")
    with _fleet(hosts, snapshots) as fleet:
        work = _look(fleet, only, upgrade)
        reports = list(work.reports.values())
        if save_to:
            work.save(save_to)
        if as_json:
            print_reports_json(reports, planned=True)
        else:
            print_plan(reports, out)
        if save_to:
            inventory = " ".join(
                f"-i {source}"
                for source in hosts.inventory or ["localhost, -c local" if hosts.local else "INVENTORY"]
            )
            say(f"Saved. To run it: ansible-playbook {inventory} {save_to / 'apply.yml'}", to=err, wrap=False)
    leave({report.status for report in reports if check or report.status != "pending"})


def _question(reports: list["HostReport"], reboot: bool) -> str:
    disks = sum(len(c.details.get("formats", ())) for report in reports for c in report.plan.changes)
    further = [f"format {counted(disks, 'disk')}"] * bool(disks) + ["reboot where needed"] * reboot
    return ", and ".join(["Apply these changes", *further]) + "?"


@on_hosts
def apply(
    hosts: Hosts,
    yes: Yes = False,
    serial: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="N hosts at a time, stopping after a batch that fails."),
    ] = None,
    reboot: Annotated[
        bool, typer.Option("--reboot", help="Reboot the hosts that need it, in batches, and go on.")
    ] = False,
    upgrade: Upgrade = False,
    pause_jobs: Annotated[
        bool,
        typer.Option(
            "--pause-jobs", help="Have jobs save and stop for a driver change or reboot, then resume."
        ),
    ] = False,
    may_format: Annotated[
        bool, typer.Option("--format", help="Let storage.scratch format empty disks. This cannot be undone.")
    ] = False,
    only: Only = None,
    as_json: Json = False,
) -> None:
    """Prepare the hosts, check the result, and start the jobs in hostprep.yaml."""
    from hostprep.cli.reports import print_outcome, print_plan, print_reports_json
    from hostprep.provision.busy_hosts import wait_for_busy_hosts
    from hostprep.provision.second_login import is_announcement

    if reboot and hosts.local:
        raise InputError(
            "hostprep cannot wait for the machine that it runs on", "Reboot it yourself, then apply again."
        )
    with _fleet(hosts) as fleet:
        work = _look(fleet, only, upgrade, reboot=reboot, pause_jobs=pause_jobs, may_format=may_format)
        wait_for_busy_hosts(fleet, work.reports, work.look)
        reports = list(work.reports.values())
        work.require_secrets()
        noted = {report.name: list(report.notes) for report in reports}
        has_changes = any(report.plan.changes for report in reports)
        if has_changes and (not as_json or (is_interactive() and not yes)):
            print_plan(reports, err if as_json else out, with_diffs=is_interactive() and not yes)
        if has_changes and not (yes or confirmed(_question(reports, reboot))):
            say("Nothing was changed.", to=err)
            raise typer.Exit(Exit.PENDING)
        work.apply(serial)
        if as_json:
            # What the firewall was about to cut off is still worth knowing once it has.
            for report in reports:
                warnings = [n for n in noted[report.name] if n.kind == "warning" and not is_announcement(n)]
                report.notes.extend(note for note in warnings if note not in report.notes)
            print_reports_json(reports, planned=False, run=work.fleet.invocation.id)
        else:
            print_outcome(reports, [note for notes in noted.values() for note in notes if has_changes])
    leave({report.status for report in reports})
