"""doctor's findings and the jobs' progress, as a file for node_exporter's textfile collector."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args

from hostprep.errors import HostprepError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Status
from hostprep.node.checks.registry import STATES, run_checks
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.records import jobs
from hostprep.node.system import files, store
from hostprep.node.system.machine import Machine
from hostprep.protocol.assignment import SPARE
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.queue import QUEUED, shown_state
from hostprep.protocol.snapshot import ProbeRequest, Snapshot

FOLDER = "/var/lib/prometheus/node-exporter"
POLICY_FILE, POLICY_VERSION = "/etc/hostprep/doctor.json", 1
_JOB_STATES = ("pending", QUEUED, SPARE, "running", "waiting", "stopped", "finished", "failed")

# The names are public, and stay. Prometheus keeps the label "job" for itself.
METRICS = {
    "hostprep_check": "1 for the status that a check has now, 0 for the others.",
    "hostprep_checked_timestamp_seconds": "When the checks last ran.",
    "hostprep_job_state": "1 for the state that a job is in, 0 for the others.",
    "hostprep_job_step": "The last step that it reported.",
    "hostprep_job_max_steps": "The step at which it ends.",
    "hostprep_job_loss": "The last loss that it logged.",
    "hostprep_job_step_seconds": "How long a step takes.",
    "hostprep_job_remaining_seconds": "The time left at that speed.",
    "hostprep_job_restarts": "Restarts since it was started.",
    "hostprep_job_training_ratio": "Its goodput: the share of its time that went into steps.",
    "hostprep_job_copy_failing": "1 while checkpoints cannot be copied.",
    "hostprep_job_spares": "Its spares, ready or not.",
    "hostprep_job_spares_ready": "Those of them that could take a rank now.",
    "hostprep_job_spare_ready": "1 while the spare `host` is ready, 0 while it is not.",
    "hostprep_job_replacements": "How often another host has taken a node's rank.",
    "hostprep_job_replaced_timestamp_seconds": "When `new` last took the rank of `old`, for that `reason`.",
}

Sample = tuple[str, dict[str, str], float | None]


def publish(machine: Machine) -> None:
    stored = store.load(machine, POLICY_FILE, POLICY_VERSION)
    policy = CheckPolicy(**stored["site"] if stored else {})
    text = exposition(take_snapshot(machine, ProbeRequest(STATES, health=True)), policy)
    store.make_folder(machine, FOLDER)
    # Debian's package gives the folder to the exporter's user, so root writes there with care.
    files.write(machine, f"{FOLDER}/hostprep.prom", files.File.ours(text.encode()))


def exposition(snapshot: Snapshot, policy: CheckPolicy) -> str:
    samples: list[Sample] = [("hostprep_checked_timestamp_seconds", {}, round(time.time()))]
    for check, verdict in run_checks(snapshot, policy).items():
        for status in get_args(Status):
            samples.append(("hostprep_check", {"id": check, "status": status}, status == verdict.status))
    with suppress(HostprepError):  # the check jobs.failed is then unknown
        samples += [sample for name, job in snapshot[jobs].items() for sample in _of_job(name, job)]
    lines = []
    for metric, meaning in METRICS.items():
        lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} gauge"]
        lines += [
            f"{name}{_labels(labels)} {float(value):.12g}"
            for name, labels, value in samples
            if name == metric and value is not None
        ]
    return "\n".join(lines) + "\n"


def _of_job(name: str, job: JobStatus) -> Iterator[Sample]:
    for state in dict.fromkeys((*_JOB_STATES, job["state"])):
        yield "hostprep_job_state", {"name": name, "state": state}, state == shown_state(job)
    values = {
        "step": job["step"],
        "max_steps": job["max_steps"],
        "loss": job["loss"],
        "step_seconds": job["seconds_per_step"],
        "remaining_seconds": job["seconds_left"],
        "restarts": job["restarts"],
        "training_ratio": job["training_share"],
        "copy_failing": bool(job["copy_problem"]),
    }
    yield from ((f"hostprep_job_{metric}", {"name": name}, value) for metric, value in values.items())
    yield from _of_spares(name, job)


def _of_spares(name: str, job: JobStatus) -> Iterator[Sample]:
    """Not from a spare, whose view may be out of date once its nodes have ended."""
    spares, replacements = job["spares"], job["replacements"]
    if job["is_spare"] or not (job["spare_hosts"] or replacements):
        return
    yield "hostprep_job_replacements", {"name": name}, len(replacements)
    if job["state"] in ACTIVE:
        yield "hostprep_job_spares", {"name": name}, len(job["spare_hosts"])
        yield "hostprep_job_spares_ready", {"name": name}, sum(not each["problem"] for each in spares)
    for spare in spares:
        yield "hostprep_job_spare_ready", {"name": name, "host": spare["host"]}, not spare["problem"]
    for last in {(each["old"], each["new"]): each for each in replacements}.values():
        labels = {"name": name, "old": last["old"], "new": last["new"], "reason": last["reason"]}
        yield "hostprep_job_replaced_timestamp_seconds", labels, round(last["time"])


def _labels(labels: dict[str, str]) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    pairs = ",".join(f'{name}="{value.translate(escapes)}"' for name, value in labels.items())
    return f"{{{pairs}}}" if pairs else ""
