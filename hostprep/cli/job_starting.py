"""`job run`, `job start` and `job restart`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.job import JobFile
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import err, out, say
from hostprep.protocol.job_spec import Start

if TYPE_CHECKING:
    from hostprep.fleet.failures import HostFailure
    from hostprep.jobs.file.schema import Job
    from hostprep.jobs.targets.systemd.deployment import Command
    from hostprep.provision.reports import HostReport

FromStep = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="STEP",
        help="Go back to this step's checkpoint, setting later ones aside. 0 begins again.",
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(help="The file whose `doctor:` the health checks follow. Default: hostprep.yaml here."),
]
Force = Annotated[bool, typer.Option("--force", help="Launch now, even though a health check fails.")]
AcceptChanges = Annotated[
    bool,
    typer.Option(
        "--accept-changes", help="Go on from the checkpoint although settings that shape training changed."
    ),
]
TrialName = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="Another name, which makes it another job and run."),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Another value for a key of the job file: env.LR=3e-4."),
]
Queue = Annotated[bool, typer.Option("--queue", help="Wait for its GPUs, behind the jobs that came before.")]

_STOPS_A_START = ("error", "unknown", "not_applicable", "waiting")


def _load(job_file: Path, name: str | None, assignments: list[str] | None, is_here: bool = False) -> "Job":
    from hostprep.jobs.file.loading import load_job
    from hostprep.jobs.file.overrides import Overrides

    return load_job(job_file, Overrides(name, assignments or (), shares_workdir=is_here))


def run(
    job_file: JobFile,
    from_step: FromStep = None,
    accept_changes: AcceptChanges = False,
    force: Force = False,
    name: TrialName = None,
    assignments: Set = None,
    config: Config = None,
) -> None:
    """Run a job here, in the foreground, without root or systemd. Ctrl-C stops it as `job stop` would."""
    from hostprep.config.loading import load_settings
    from hostprep.jobs.targets.foreground import run_here

    asked = Start(from_step=from_step, force=force, accept_changes=accept_changes)
    run_here(
        _load(job_file, name, assignments, is_here=True), asked, load_settings(config).config.check_policy
    )


@on_hosts
def start(
    hosts: Hosts,
    job_file: JobFile,
    accept_changes: AcceptChanges = False,
    force: Force = False,
    queue: Queue = False,
    name: TrialName = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Copy a job to its nodes and start it, or resume it if it has stopped or failed."""
    asked = Start(force=force, accept_changes=accept_changes)
    _deploy(hosts, _load(job_file, name, assignments), "start", asked, queue, as_json)


@on_hosts
def restart(
    hosts: Hosts,
    job_file: JobFile,
    from_step: FromStep = None,
    accept_changes: AcceptChanges = False,
    force: Force = False,
    queue: Queue = False,
    name: TrialName = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Stop a job as `job stop` does, copy its files again, and go on from the last checkpoint."""
    asked = Start(from_step=from_step, force=force, accept_changes=accept_changes)
    _deploy(hosts, _load(job_file, name, assignments), "restart", asked, queue, as_json)


def failures_of(reports: list["HostReport"], as_json: bool) -> dict[str, "HostFailure"]:
    """It prints the notes that are none."""
    from hostprep.cli.reports import print_notes
    from hostprep.fleet.failures import HostFailure

    print_notes(reports, err if as_json else out, lambda note: note.kind not in _STOPS_A_START)
    failures = {report.name: report.failure for report in reports if report.failure}
    for report in reports:
        if obstacles := [note for note in report.notes if note.kind in _STOPS_A_START]:
            reasons = "\n".join(f"{note.subject}: {note.reason}" for note in obstacles)
            remedies = "\n".join(dict.fromkeys(note.remedy for note in obstacles))
            failures.setdefault(report.name, HostFailure(reasons, remedies))
    return failures


def _deploy(hosts: Hosts, job: "Job", command: "Command", asked: Start, queue: bool, as_json: bool) -> None:
    from hostprep.cli.job_reports import report_statuses
    from hostprep.jobs.placement import IF_SILENT, for_a_new_run
    from hostprep.jobs.start import start as start_job
    from hostprep.protocol.queue import shown_state

    with hosts.reach(f"job {command}", hosts.settings()) as fleet:
        reports, statuses = start_job(fleet, job, command, asked, queue)
        failures = failures_of(reports, as_json)
        if not failures and not any(report.made for report in reports):
            name = job.settings.name
            # A job that no node has any more is left alone only because it has finished.
            of_nodes = (found[name] for found in statuses.values() if found and not found[name]["is_spare"])
            first = next(of_nodes, None)
            state = shown_state(first) if first else "finished"
            hint = {
                "finished": f" {for_a_new_run(job)}",
                "waiting": " It goes on by itself; --force would not wait for the health checks.",
            }.get(state, "")
            if first and state == "waiting" and first["cause"] == "peer":
                hint = ""  # its remedy follows
            say(f"Job {name} is {state}, so nothing was started.{hint}", to=err)
        report_statuses(statuses, failures, as_json)
        if all(report.status == "unreachable" for report in reports):
            say(f"The job is not started elsewhere while its host may be running it. {IF_SILENT}", to=err)
    leave([failure.status for failure in failures.values()])
