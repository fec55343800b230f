"""The commands for a job that has been started."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import err, out, print_json, printable, say
from hostprep.errors import InputError

if TYPE_CHECKING:
    from hostprep.fleet.failures import HostFailure
    from hostprep.fleet.fleet import Fleet
    from hostprep.jobs.control import Statuses

app = typer.Typer(help="Run training jobs that resume by themselves.", no_args_is_help=True)

JobFile = Annotated[Path, typer.Argument(metavar="JOBFILE", help="The job's YAML file.", show_default=False)]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.", show_default=False)]

_REDRAW_SECONDS = 1


@on_hosts
def status(
    hosts: Hosts,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: every job.", show_default=False)
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it current until the job ends.")] = False,
    as_json: Json = False,
) -> None:
    """Show a job's state, progress and restarts. Exits with 1 if it has failed or lacks a node."""
    from hostprep.cli.job_reports import report_statuses
    from hostprep.jobs import control

    if watch and as_json:
        raise InputError("--json prints one document, so it cannot watch", "Give one of the two.")
    with hosts.reach("job status", hosts.settings()) as fleet:
        statuses = control.statuses(fleet, name, but_busy=True)
        report_statuses(statuses, fleet.failures, as_json)
        if watch:
            statuses = _watch(fleet, name, statuses)
        if not (as_json or fleet.failures or any(statuses.values())):
            say("No job is installed.")
        missed = list(control.removal_missed(fleet, statuses))
    for warning in (*missed, *control.busy_leftovers(statuses)):
        say((warning, "yellow"), to=err)
    for problem in (split := control.split_jobs(statuses)).values():
        say((problem, "red"), ". `hostprep job start` starts it on all of them.", to=err)
    states = ["failed"] * len(split) + [
        job["state"] for installed in statuses.values() for job in installed.values()
    ]
    leave([state for state in states if state == "failed"] + [f.status for f in fleet.failures.values()])


def _watch(fleet: "Fleet", name: str | None, statuses: "Statuses") -> "Statuses":
    from hostprep.cli.job_reports import report_statuses
    from hostprep.jobs import control

    def draw() -> None:
        with out:  # in one piece, or it would flicker
            out.clear()
            say((time.strftime("\n%H:%M:%S"), "dim"))
            report_statuses(now[0], now[1], as_json=False)

    now = shown = (statuses, fleet.failures)
    drawn = time.monotonic()
    for latest in control.watched(fleet, name, statuses):
        now = (latest, fleet.failures)
        if now != shown and time.monotonic() - drawn >= _REDRAW_SECONDS:
            draw()
            shown, drawn = now, time.monotonic()
    if now != shown:
        draw()
    return now[0]


@on_hosts
def checkpoints(hosts: Hosts, name: Name, as_json: Json = False) -> None:
    """List a job's checkpoints on each of its nodes, those that were set aside too."""
    from hostprep.cli.host_reports import print_failures, print_hosts_json
    from hostprep.cli.job_reports import print_checkpoints
    from hostprep.jobs import control

    with hosts.reach("job checkpoints", hosts.settings()) as fleet:
        found = control.checkpoints(fleet, name, list(control.of_nodes(fleet, name)))
        if as_json:
            print_hosts_json(found, fleet.failures, lambda listed: {"checkpoints": listed or []})
        else:
            print_checkpoints(name, found)
            print_failures(fleet.failures, out)
    leave([failure.status for failure in fleet.failures.values()])


@on_hosts
def fetch(
    hosts: Hosts,
    name: Name,
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Default: NAME.", show_default=False)
    ] = None,
    step: Annotated[int | None, typer.Option(min=1, help="This step's checkpoint instead.")] = None,
    stage: Annotated[
        int | None,
        typer.Option(
            min=1, help="The stage of --step, as in `job checkpoints`. Default: the last that has it."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Bring a job's output folder here, without its checkpoints. Run again, it brings only what is new."""
    from hostprep.cli.job_reports import report_fetch
    from hostprep.jobs import fetching

    if stage and not step:
        raise InputError("--stage chooses among checkpoints", "Give --step too.")
    with hosts.reach("job fetch", hosts.settings()) as fleet:
        fetched = fetching.fetch(fleet, name, folder or Path(name), step, stage)
        report_fetch(fetched, fleet.failures, as_json)
    pending = ["pending" for each in fetched.values() if each.left_out]
    has_looked = fetched and not fleet.failures.keys() & fetched.keys()
    if has_looked and fetching.is_empty(fetched):
        leave(["failed"])
    leave(pending + [failure.status for failure in fleet.failures.values()])


@on_hosts
def logs(
    hosts: Hosts,
    name: Name,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many of the last lines.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    as_json: Json = False,
) -> None:
    """Print a job's output, from each of its nodes or from those in --limit."""
    from hostprep.cli.host_reports import print_failures, print_hosts_json
    from hostprep.jobs import control

    if follow and as_json:
        raise InputError("--json prints one document, so it cannot follow", "Give one of the two.")
    with hosts.reach("job logs", hosts.settings()) as fleet:
        found = control.statuses(fleet, name, but_busy=True)
        # A node that is down now may come back.
        peers = {peer for installed in found.values() for peer in installed[name]["hosts"]}
        nodes = [*found, *(host for host in fleet.failures if follow and host in peers)]

        def show(host: str, said: list[str]) -> None:
            label = f"{host}: " if len(nodes) > 1 else ""
            print(printable("".join(f"{label}{line}\n" for line in said)), end="", flush=True)

        def tell_of_loss(host: str, failure: "HostFailure") -> None:
            if not failure.refused_by:
                say((f"{host}: {failure.message}; trying again", "yellow"), to=err)

        if follow:
            for host, said in control.followed_lines(fleet, name, nodes, lines, tell_of_loss):
                show(host, said)
        elif as_json:
            logs = control.log_lines(fleet, name, nodes, lines)
            print_hosts_json(logs, fleet.failures, lambda lines: {"lines": lines or []})
        else:
            for host, said in control.log_lines(fleet, name, nodes, lines).items():
                show(host, said)
        print_failures(fleet.failures, err)
    leave([failure.status for failure in fleet.failures.values()])


@on_hosts
def stop(hosts: Hosts, name: Name, as_json: Json = False) -> None:
    """Stop a job until `job start`, across reboots too.

    A Trainer, Lightning or a Loop saves first. Any other script only ends a save that it has begun.
    """
    from hostprep.cli.job_reports import report_statuses
    from hostprep.jobs import control

    with hosts.reach("job stop", hosts.settings()) as fleet:
        stopped = control.stop(fleet, name)
        report_statuses(stopped, fleet.failures, as_json)
        _warn_of_missed(control.may_go_on(stopped, name), "stop")
    leave([failure.status for failure in fleet.failures.values()])


@on_hosts
def remove(hosts: Hosts, name: Name, as_json: Json = False) -> None:
    """Stop a job and take its unit, code and secrets away. Its state, working folder and outputs stay."""
    from hostprep.cli.job_reports import report_statuses
    from hostprep.jobs import control

    with hosts.reach("job remove", hosts.settings()) as fleet:
        removed = control.stop(fleet, name, remove=True)
        for installed in removed.values():
            installed[name]["state"] = "removed"
        report_statuses(removed, fleet.failures, as_json)
        _warn_of_missed(control.may_go_on(removed, name), "remove")
    leave([failure.status for failure in fleet.failures.values()])


def _warn_of_missed(hosts: list[str], command: str) -> None:
    if hosts:
        told = f"{', '.join(hosts)} can go on with the job by themselves, unless they have heard of this."
        say((f"{told} Run `job {command}` for them too.", "yellow"), to=err)


def explain(
    log: Annotated[
        Path, typer.Argument(metavar="LOGFILE", help="Any training log; - for stdin.", show_default=False)
    ],
    as_json: Json = False,
) -> None:
    """Say why a run died, and whether to retry it, repair the node or change the job."""
    from hostprep.jobs.logs import last_failure
    from hostprep.node.jobs.causes import diagnosis

    cause = diagnosis.explain(last_failure(Path("/dev/stdin") if str(log) == "-" else log))
    if as_json:
        print_json(
            cause=cause.name,
            action=cause.action,
            summary=cause.summary,
            evidence=cause.evidence,
            remedy=cause.remedy,
        )
        return
    say((f"{cause.action}: ", "bold"), cause.summary)
    for line in cause.evidence:
        say((f"| {line}", "dim"), indent=2)
    say(cause.remedy, indent=2)
