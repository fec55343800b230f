"""`job ...`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import err, out, print_json, printable, say

if TYPE_CHECKING:
    from hostprep.fleet.failures import Failure
    from hostprep.fleet.jobs import Statuses
    from hostprep.node.jobs import Status
    from hostprep.topics.job import Command

app = typer.Typer(help="Run training jobs that resume by themselves.", no_args_is_help=True)

JobFile = Annotated[Path, typer.Argument(metavar="JOBFILE", help="The job's YAML file.", show_default=False)]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.", show_default=False)]

_STYLES = {"running": "green", "finished": "bold green", "failed": "bold red"}
_STOPS_A_START = ("error", "unknown", "not_applicable", "waiting")
_JSON_FIELDS = ("state", "step", "max_steps", "loss", "checkpoint", "restarts", "reason", "output_dir")


@app.command(epilog="Example: hostprep job run job/job.yaml")
def run(job_file: JobFile) -> None:
    """Run a job on this machine, in the foreground, without root or systemd. Ctrl-C saves and stops."""
    from hostprep.config.job_loading import load_job
    from hostprep.jobs.foreground import run_here

    leave([] if run_here(load_job(job_file)) else ["failed"])


@app.command(epilog="Example: hostprep job start job/job.yaml -i hosts.ini")
@on_hosts
def start(hosts: Hosts, job_file: JobFile, as_json: Json = False) -> None:
    """Copy a job to its nodes and start it, or resume it if it has stopped or failed."""
    _deploy(hosts, job_file, "start", as_json)


@app.command(epilog="Example: hostprep job restart job/job.yaml -i hosts.ini")
@on_hosts
def restart(hosts: Hosts, job_file: JobFile, as_json: Json = False) -> None:
    """Have a job save and stop, copy its files again, and go on from the last checkpoint."""
    _deploy(hosts, job_file, "restart", as_json)


def _deploy(hosts: Hosts, job_file: Path, command: "Command", as_json: bool) -> None:
    from hostprep.cli.reports import print_notes
    from hostprep.config.job_loading import load_job
    from hostprep.fleet import jobs
    from hostprep.fleet.failures import Failure

    job = load_job(job_file)
    with hosts.reach(f"job {command}", hosts.settings()) as fleet:
        reports, statuses = jobs.start(fleet, job, command)
        print_notes(reports, err if as_json else out, lambda note: note.kind not in _STOPS_A_START)
        failures = {report.name: report.failure for report in reports if report.failure}
        for report in reports:
            if obstacles := [note for note in report.notes if note.kind in _STOPS_A_START]:
                reasons = "\n".join(f"{note.subject}: {note.reason}" for note in obstacles)
                failures.setdefault(
                    report.name, Failure(reasons, "\n".join(note.remedy for note in obstacles))
                )
        if not failures and not any(report.made for report in reports):
            state = next(iter(statuses.values()))[job.settings.name]["state"]
            hint = (
                " `hostprep job restart` would go on from its last checkpoint." if state == "finished" else ""
            )
            say(f"Job {job.settings.name} is {state}, so nothing was started.{hint}", to=err)
        _report(statuses, failures, as_json)
    leave([failure.status for failure in failures.values()])


@app.command(epilog="Example: hostprep job status example -i hosts.ini")
@on_hosts
def status(
    hosts: Hosts,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: every job.", show_default=False)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a job's state, step and last checkpoint. Exits with 1 if it has failed or lacks a node."""
    from hostprep.fleet import jobs

    with hosts.reach("job status", hosts.settings()) as fleet:
        statuses = jobs.statuses(fleet, name)
        _report(statuses, fleet.failures, as_json)
        if not (as_json or fleet.failures or any(statuses.values())):
            say("No job is installed.")
    for problem in (split := jobs.split_jobs(statuses)).values():
        say((problem, "red"), ". `hostprep job start` starts it on all of them.", to=err)
    states = ["failed"] * len(split) + [
        job["state"] for installed in statuses.values() for job in installed.values()
    ]
    leave([state for state in states if state == "failed"] + [f.status for f in fleet.failures.values()])


@app.command(epilog="Example: hostprep job logs example -i hosts.ini -f")
@on_hosts
def logs(
    hosts: Hosts,
    name: Name,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many of the last lines.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    as_json: Json = False,
) -> None:
    """Print a job's output, from each of its nodes or from those in --limit."""
    from hostprep.cli.reports import failure_json, print_failures
    from hostprep.errors import InputError
    from hostprep.fleet import jobs

    if follow and as_json:
        raise InputError("--json prints one document, so it cannot follow", "Give one of the two.")
    with hosts.reach("job logs", hosts.settings()) as fleet:
        said: dict[str, list[str]] = {host: [] for host in jobs.statuses(fleet, name)}
        for host, line in jobs.log_lines(fleet, name, list(said), lines, follow):
            if as_json:
                said[host].append(line)
            else:
                print(printable(f"{host}: {line}" if len(said) > 1 else line), flush=True)
        if as_json:
            names = dict.fromkeys([*said, *fleet.failures])
            print_json(
                hosts=[
                    {"name": n, "lines": said.get(n, []), "error": failure_json(fleet.failures.get(n))}
                    for n in names
                ]
            )
        print_failures(fleet.failures, err)
    leave([failure.status for failure in fleet.failures.values()])


@app.command(epilog="Example: hostprep job stop example -i hosts.ini")
@on_hosts
def stop(hosts: Hosts, name: Name, as_json: Json = False) -> None:
    """Have a job save and stop. It stays stopped, across reboots too, until `job start`."""
    from hostprep.fleet import jobs

    with hosts.reach("job stop", hosts.settings()) as fleet:
        _report(jobs.stop(fleet, name), fleet.failures, as_json)
    leave([failure.status for failure in fleet.failures.values()])


@app.command(epilog="Example: hostprep job remove example -i hosts.ini")
@on_hosts
def remove(hosts: Hosts, name: Name, as_json: Json = False) -> None:
    """Stop a job and take its unit and secrets away. Its working folder and outputs stay."""
    from hostprep.fleet import jobs

    with hosts.reach("job remove", hosts.settings()) as fleet:
        removed = jobs.stop(fleet, name, remove=True)
        for installed in removed.values():
            installed[name]["state"] = "removed"
        _report(removed, fleet.failures, as_json)
    leave([failure.status for failure in fleet.failures.values()])


@app.command(epilog="Example: hostprep job logs example -i hosts.ini -n 2000 | hostprep job explain -")
def explain(
    log: Annotated[
        Path, typer.Argument(metavar="LOGFILE", help="Any training log; - for stdin.", show_default=False)
    ],
    as_json: Json = False,
) -> None:
    """Say why a run died, and whether to retry it, repair the node or change the job."""
    from hostprep.jobs.logs import last_failure
    from hostprep.node import causes

    cause = causes.explain(last_failure(Path("/dev/stdin") if str(log) == "-" else log))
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


def _report(statuses: "Statuses", failures: dict[str, "Failure"], as_json: bool) -> None:
    from hostprep.cli.reports import failure_json, print_failures

    if not as_json:
        for host, installed in statuses.items():
            for name, job in installed.items():
                _print_status(host, name, job)
        print_failures(failures, out)
        return
    hosts = [
        {
            "name": host,
            "jobs": [
                {"name": name, **{field: value for field, value in job.items() if field in _JSON_FIELDS}}
                for name, job in statuses.get(host, {}).items()
            ],
            "error": failure_json(failures.get(host)),
        }
        for host in dict.fromkeys([*statuses, *failures])
    ]
    print_json(hosts=hosts)


def _print_status(host: str, name: str, job: "Status") -> None:
    say((f"{name} on {host}", "bold"), ": ", (job["state"], _STYLES.get(job["state"], "yellow")))
    rows = {
        "step": None if job["step"] is None else f"{job['step']} of {job['max_steps'] or '?'}",
        "loss": None if job["loss"] is None else f"{job['loss']:.4g}",
        "checkpoint": job["checkpoint"],
        "output": job["output_dir"],
        "restarts": job["restarts"] or None,
        "reason": job["reason"] or None,
    }
    for label, value in rows.items():
        if value is not None:
            say((f"{label:<12}", "dim"), str(value), indent=2)
    for line in job["last_output"][-10:]:
        say((f"| {line}", "dim"), indent=2)
