"""How a job's status and its checkpoints are shown."""

import shlex
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from hostprep.cli.host_reports import print_failures, print_hosts_json
from hostprep.cli.terminal import Piece, out, say
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.redaction import redacted
from hostprep.jobs.control import Statuses
from hostprep.protocol.assignment import in_words
from hostprep.protocol.job_state import RESUME_TEXTS
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.progress import PROGRESS_FIELDS
from hostprep.protocol.queue import shown_state
from hostprep.wording import counted, duration_text, size_text, some_of

if TYPE_CHECKING:
    from hostprep.jobs.fetching import Fetched
    from hostprep.node.jobs.outputs import Checkpoint

STATE_STYLES = {
    "queued": "cyan",
    "spare": "cyan",
    "running": "green",
    "finished": "bold green",
    "failed": "bold red",
}
_CHECKPOINT_STYLES = {"sealed": "green", "damaged": "bold red", "set_aside": "dim"}
_JSON_FIELDS = (
    *("state", "cause", "reason", "remedy", "ended", *PROGRESS_FIELDS, "losses", "seconds_left"),
    *("training_share", "restarts", "history", "output_dir", "resume", "level"),
    *("time_spent", "slow_ranks", "buffer_bytes", "standby_bytes"),
    *("rank", "is_spare", "spares", "replacements"),
)
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
_SPARKLINE_WIDTH = 40
_RESTARTS_SHOWN = 5


def report_statuses(statuses: Statuses, failures: dict[str, HostFailure], as_json: bool) -> None:
    if as_json:
        print_hosts_json(statuses, failures, _jobs_json)
        return
    # Nodes that have the same to say, say it once.
    alike: dict[tuple[str, str, str, str | None, str, int, bool], list[str]] = {}
    for host, installed in statuses.items():
        for name, job in installed.items():
            of_the_copy = job["copy_problem"] or job["copy_warning"]
            key = name, shown_state(job), job["reason"], of_the_copy, "".join(job["slow_ranks"])
            has_nodes = any(name in statuses.get(node, ()) for node in job["hosts"])
            if not (job["is_spare"] and has_nodes and job["state"] == "finished"):
                alike.setdefault((*key, len(job["replacements"]), job["is_spare"]), []).append(host)
    for (name, *_), hosts in sorted(alike.items(), key=lambda each: each[0][-1]):
        _print_status(name, hosts, statuses[hosts[0]][name])
    print_failures(failures, out)


def _jobs_json(installed: dict[str, Any] | None) -> dict[str, Any]:
    jobs = (installed or {}).items()
    return {
        "jobs": [
            {
                "name": name,
                **{field: job[field] for field in _JSON_FIELDS},
                "run_id": next(iter(job["run_ids"]), None),
            }
            for name, job in jobs
        ]
    }


def _print_status(name: str, hosts: list[str], job: JobStatus) -> None:
    state = shown_state(job)
    say((f"{name} on {some_of(hosts)}", "bold"), ": ", (state, STATE_STYLES.get(state, "yellow")))
    for label, value in _spare_rows(job) if job["is_spare"] else _rows(job):
        say((f"{label:<12}", "dim"), value, indent=2)
    for line in job["last_output"][-10:]:
        say((f"| {line}", "dim"), indent=2)


def _rows(job: JobStatus) -> Iterator[tuple[str, Piece]]:
    if job["ended"]:
        yield "ended", f"{_clock(job['ended'])}, {duration_text(max(time.time() - job['ended'], 0))} ago"
    if job["assignments"]:
        yield "set", shlex.join(redacted(job["assignments"]))
    if job["step"] is not None:
        done = f" of {job['max_steps']} ({job['step'] / job['max_steps']:.0%})" if job["max_steps"] else ""
        yield "step", f"{job['step']}{done}"
    if job["loss"] is not None:
        yield "loss", f"{job['loss']:.4g}  {sparkline([loss for _, loss in job['losses']], out.encoding)}"
    if seconds := job["seconds_per_step"]:
        speed = f"{seconds:.3g} s a step" if seconds >= 1 else f"{1 / seconds:.3g} steps a second"
        yield "speed", speed + (f", {duration_text(job['seconds_left'])} left" if job["seconds_left"] else "")
    if job["training_share"] is not None:
        yield "training", f"{job['training_share']:.0%} of the time"
    yield from _time_rows(job)
    for warning in job["slow_ranks"]:
        yield "slow", (warning, "yellow")
    held = {"save buffers": job["buffer_bytes"], "standby ranks": job["standby_bytes"]}
    if any(held.values()):
        yield "memory", ", ".join(f"{size_text(size)} for {what}" for what, size in held.items() if size)
    if job["run_ids"]:
        yield "run", job["run_ids"][0] + (f", {len(job['stages'])} stages" if len(job["stages"]) > 1 else "")
    if shown_state(job) not in ("finished", "queued"):
        yield "resume", (RESUME_TEXTS[job["resume"]], "yellow" if job["resume"] == "no" else "")
    if job["checkpoint"]:
        yield "checkpoint", job["checkpoint"]
    if copy := _copy_row(job):
        yield "copy", copy
    if job["output_dir"]:
        yield "output", job["output_dir"]
    if job["restarts"]:
        yield "restarts", str(job["restarts"])
    for restart in job["history"][-_RESTARTS_SHOWN:]:
        who = restart["reason"].partition("): ")[2] if restart["cause"] == "hang" else ""
        why = restart["cause"] + (f" ({who})" if who else "")
        yield "", f"{_clock(restart['time'])}, step {restart['step'] or 0}: {why}"
    for index, each in enumerate(job["replacements"][-_RESTARTS_SHOWN:]):
        yield "" if index else "replaced", f"{_clock(each['time'])}: {in_words(each)}"
    if job["spares"]:
        ready = [each["host"] for each in job["spares"] if not each["problem"]]
        yield (
            "spares",
            f"{len(ready)} of {len(job['spares'])} ready" + (f": {some_of(ready)}" if ready else ""),
        )
    for spare in (each for each in job["spares"] if each["problem"]):
        yield "", (f"{spare['host']}: {spare['problem']}", "yellow")
    if job["reason"]:
        yield "reason", job["reason"]
    if job["remedy"] and job["state"] != "running":
        yield "remedy", job["remedy"]


def _spare_rows(job: JobStatus) -> Iterator[tuple[str, Piece]]:
    if shown_state(job) != "spare":
        yield "reason", ", and ".join(filter(None, ["it is a spare", job["reason"]]))
    elif job["reason"]:
        yield "not ready", (job["reason"], "yellow")
    if job["remedy"]:
        yield "remedy", job["remedy"]


def _time_rows(job: JobStatus) -> Iterator[tuple[str, Piece]]:
    spent = cast("dict[str, float]", job["time_spent"] or {})
    for index, (name, seconds) in enumerate(spent.items()):
        share = seconds / sum(spent.values())
        yield "" if index else "time", f"{name.replace('_', ' '):<15}{share:>6.1%}  {duration_text(seconds)}"


def _copy_row(job: JobStatus) -> Piece | None:
    if job["copy_problem"]:
        return job["copy_problem"], "yellow"
    copied = [f"step {job['copied_step']}"] if job["copied_step"] else []
    told = " and ".join([*copied, "the results"] if job["results_copied"] else copied)
    if job["results_copied"] is False:
        return ", but ".join(filter(None, [told, "not yet the results"])), "yellow"
    if job["copy_warning"]:
        return ", but ".join(filter(None, [told, f"it may be no backup: {job['copy_warning']}"])), "yellow"
    return told or None


def sparkline(values: list[float], encoding: str = "utf-8") -> str:
    width, bars = min(len(values), _SPARKLINE_WIDTH), _BARS if encoding.startswith("utf") else _PLAIN_BARS
    if width < 2:
        return ""
    slices = [values[len(values) * at // width : len(values) * (at + 1) // width] for at in range(width)]
    means = [sum(part) / len(part) for part in slices]
    low, span = min(means), (max(means) - min(means)) or 1
    return "".join(bars[round((mean - low) / span * (len(bars) - 1))] for mean in means)


def print_checkpoints(name: str, found: Mapping[str, list["Checkpoint"]]) -> None:
    for host, listed in found.items():
        say((f"{name} on {host}", "bold"), "" if listed else ": no checkpoints")
        has_stages = len({each["stage"] for each in listed} - {None}) > 1
        for each in listed:
            loss = "" if each["loss"] is None else f"loss {each['loss']:.4g}"
            say(
                f"  stage {each['stage'] or '-'}" if has_stages else "",
                f"{each['step']:>7}  ",
                (f"{each['state'].replace('_', ' '):<11}", _CHECKPOINT_STYLES.get(each["state"], "yellow")),
                f"{size_text(each['size']):>10}  {_clock(each['time'])}  ",
                f"{loss:<15}" if each["is_finite"] else ("loss not finite", "red"),
                (f"  {each['path']}{' (extra)' if each['is_extra'] else ''}", "dim"),
                wrap=False,
            )


def report_fetch(fetched: Mapping[str, "Fetched"], failures: dict[str, HostFailure], as_json: bool) -> None:
    from hostprep.jobs.fetching import is_empty

    if as_json:
        print_hosts_json(fetched, failures, _fetched_json)
        return
    for host, each in fetched.items():
        told = f"{counted(len(each.files), 'file')} in {each.folder}, {size_text(each.size)} downloaded"
        say((host, "bold"), f": {told}")
        if is_empty(fetched) or each.is_checkpoint:
            say(
                f"{'from' if each.is_checkpoint else 'found no result in'} {some_of(each.looked_in)}",
                indent=2,
            )
        if is_empty(fetched) and each.hint:
            say(each.hint, indent=2)
        if each.left_out:
            say(
                (
                    f"left out, as still being written or not the job's to read: {some_of(each.left_out)}",
                    "yellow",
                ),
                indent=2,
            )
    print_failures(failures, out)


def _fetched_json(each: "Fetched | None") -> dict[str, Any]:
    if each is None:
        return {"folder": None, "files": [], "size": 0, "left_out": [], "looked_in": []}
    return {"folder": str(each.folder)} | {
        name: getattr(each, name) for name in ("files", "size", "left_out", "looked_in")
    }


def _clock(moment: float) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(moment))
