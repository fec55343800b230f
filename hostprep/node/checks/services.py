"""systemd's units and hostprep's jobs."""

import shlex

from hostprep.errors import UnsupportedError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Verdict
from hostprep.node.checks.idle_units import why_idle
from hostprep.node.probe.records import jobs
from hostprep.node.probe.system import failed_units
from hostprep.protocol.assignment import STARTING
from hostprep.protocol.queue import shown_state
from hostprep.protocol.snapshot import Snapshot
from hostprep.wording import counted

# A failed motd-news.service is worth a word; without one of these, training is at risk.
_ESSENTIAL = ("nvidia-", "hostprep-", "docker", "containerd", "ssh", "ufw", "fail2ban", "chrony", "openibd")


def no_failed_units(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No systemd unit has failed, except for NVIDIA's that have nothing to do on this hardware."""
    units = [unit for unit in snapshot[failed_units] if not unit.startswith("hostprep-job@")]
    idle = {unit: why for unit in units if (why := why_idle(unit, snapshot, policy))}
    failed = [unit for unit in units if unit not in idle]
    if not failed:
        summary = "no unit that is needed here has failed" if idle else "no unit has failed"
        return Verdict("pass", summary, [f"{unit} has exited: {why}" for unit, why in idle.items()])
    essential = [unit for unit in failed if unit.startswith(_ESSENTIAL) or unit.endswith(".mount")]
    first = shlex.quote((essential or failed)[0])
    remedy = f"see why with `journalctl -u {first}`, then: sudo systemctl restart {first}"
    return Verdict("fail" if essential else "warn", f"{counted(len(failed), 'unit')} failed", failed, remedy)


def no_failed_jobs(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No job has given up, waits for anything but its turn, or has a spare that is not ready."""
    installed = snapshot[jobs]
    if not installed:
        raise UnsupportedError("no job is installed")
    if failed := {name: job["reason"] for name, job in installed.items() if job["state"] == "failed"}:
        remedy = f"see why with `hostprep job logs {next(iter(failed))}`; `hostprep job start` resumes it"
        evidence = [f"{name}: {reason}" for name, reason in failed.items()]
        return Verdict("fail", f"{counted(len(failed), 'job')} failed", evidence, remedy)
    states = {name: shown_state(job) for name, job in installed.items()}
    if waiting := {name: job["reason"] for name, job in installed.items() if states[name] == "waiting"}:
        evidence = [f"{name}: {reason}" for name, reason in waiting.items()]
        remedy = installed[next(iter(waiting))]["remedy"] or "It goes on by itself once that is fixed."
        return Verdict("warn", f"{counted(len(waiting), 'job')} waiting", evidence, remedy)
    spares = [(name, each) for name, job in installed.items() for each in job.get("spares", ())]
    if bad := [
        f"{name}: {it['host']}: {it['problem']}" for name, it in spares if it["problem"] not in ("", STARTING)
    ]:
        remedy = "`hostprep job status` has more. `hostprep job start` deploys a spare that lacks the job."
        return Verdict("warn", f"{counted(len(bad), 'spare')} not ready", bad, remedy)
    if hidden := [name for name, job in installed.items() if job["state"] == "unknown"]:
        evidence = [f"{name}: not running" for name in hidden]
        return Verdict("unknown", "only root can read how a job has ended", evidence, "Run doctor with sudo.")
    evidence = [f"{name}: {state}" for name, state in states.items()]
    return Verdict("pass", "no job has failed", evidence)
