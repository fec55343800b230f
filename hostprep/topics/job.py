"""A job on one of its nodes: its code, environment and unit. A job that has been started is left as it is."""

import hashlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hostprep.assets import render
from hostprep.config.job import Job
from hostprep.config.schema import HostConfig
from hostprep.jobs.environment import environment_name
from hostprep.jobs.gpus import GpusUnusableError, usable_gpus
from hostprep.jobs.launch import Placement, job_spec
from hostprep.node import paths
from hostprep.node.changes import key
from hostprep.node.jobspec import EXIT_GAVE_UP
from hostprep.node.machine import UnsupportedError
from hostprep.node.paths import JobPaths
from hostprep.node.probe.records import jobs
from hostprep.node.probe.system import accounts, system
from hostprep.topics.archive import archive_reads
from hostprep.topics.driver import toolkit
from hostprep.topics.driver.present import is_working, loaded_version
from hostprep.topics.host import Host, Part
from hostprep.topics.network import NAME_THE_NETWORK
from hostprep.topics.resources import (
    Item,
    Note,
    Resource,
    file,
    file_state,
    keys,
    package,
    running,
    unit_keys,
)
from hostprep.topics.training import ENVIRONMENT_FILE, absent_volume, folder_for, user_resource

Command = Literal["apply", "start", "restart"]

# The states from which each command starts a job.
STARTS_FROM = {
    "apply": ("pending",),
    "start": ("pending", "stopped", "failed"),
    "restart": ("pending", "stopped", "failed", "finished"),
}
_ROOT_FOLDER = {"mode": "0755", "owner": "root", "group": "root"}


@dataclass(frozen=True)
class Deployment:
    job: Job
    code: bytes
    program: bytes
    command: Command
    token: str  # this run's; a node that has it has been started by this run

    @property
    def name(self) -> str:
        return self.job.settings.name

    @property
    def uploads(self) -> dict[str, bytes]:
        return {_digest(content): content for content in (self.code, self.program)}


@dataclass(frozen=True)
class Layout:
    user: str
    workdir: str
    output_dir: str
    python: str | None  # None when an environment is built

    @classmethod
    def of(cls, job: Job, config: HostConfig) -> "Layout":
        settings = job.settings
        workdir = config.training.under_root(f"jobs/{settings.name}")
        output_dir = settings.output_dir or f"{config.training.runs}/{settings.name}"
        return cls(
            user=settings.user or config.training.user,
            workdir=workdir,
            output_dir=posixpath.normpath(posixpath.join(workdir, output_dir)),
            python=posixpath.join(workdir, settings.python) if settings.python else None,
        )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _as_started(host: Host) -> Iterator[Item]:
    """Every started job's unit and description stay as they were deployed, whoever started it."""
    for name, status in host.snapshot.get(jobs, {}).items():
        if status["is_paused"] and host.awaits:
            yield Note("deferred", f"job {name}", f"it stays paused until after {host.awaits}")
        elif status["is_paused"] and loaded_version(host) and not is_working(host):
            yield Note("waiting", f"job {name}", "it stays paused while the driver does not answer")
        elif status["is_paused"]:
            yield Resource("resume", name, "running", "an apply paused it", "start", found="paused")
        for path in (JobPaths(name).spec, JobPaths(name).unit_file):
            if owned := host.owned.get(key("file", path)):
                reloads = ("systemd",) * path.endswith(".service")
                yield Resource("file", path, owned["written"], "as the job was started", "job", reloads)


PARTS = [Part("job", lambda _: True, lambda _: (), _as_started)]


def job_part(deployment: Deployment, nodes: list[str], elsewhere: list[Note]) -> Part:
    """`nodes` are the job's in rank order; `elsewhere` is what keeps it from starting on other hosts."""

    def reads(config: HostConfig) -> list[str]:
        job, layout = JobPaths(deployment.name), Layout.of(deployment.job, config)
        return [
            key("user", layout.user),
            *keys("package", "python3-psutil", "python3-venv", "python3-packaging"),
            *keys("directory", paths.PROGRAMS, job.folder, job.state_dir, layout.workdir, layout.output_dir),
            key("directory", config.training.runs),
            *keys("upload", job.code, paths.program(_digest(deployment.program))),
            *keys("file", job.spec, job.unit_file, job.start_token),
            *unit_keys(job.unit),
            key("secrets", job.secrets),
            *(archive_reads(config) if deployment.job.settings.deepspeed else ()),
            key("interpreter", layout.python) if layout.python else "environment:*",
        ]

    def wants(host: Host) -> Iterator[Item]:
        return _job(host, deployment, nodes, elsewhere) if host.name in nodes else iter(())

    return Part(f"job.{deployment.name}", lambda _: True, reads, wants)


def _job(host: Host, deployment: Deployment, nodes: list[str], elsewhere: list[Note]) -> Iterator[Item]:
    subject, job = f"job {deployment.name}", JobPaths(deployment.name)
    if not host.snapshot[system]["systemd"]:
        raise UnsupportedError(
            "systemd is not running here; run the job in the foreground with `hostprep job run`"
        )
    status = host.snapshot[jobs].get(deployment.name)
    state = status["state"] if status else "pending"
    just_started = status is not None and status["start_token"] == deployment.token and state != "pending"
    if status and just_started and state == "failed":
        yield Note(
            "error",
            subject,
            f"it failed at once: {status['reason']}",
            f"See `hostprep job logs {deployment.name}`.",
        )
    elif status and status["is_paused"] and deployment.command == "apply":
        return
    elif just_started or state not in STARTS_FROM[deployment.command]:
        yield from _left_running(host, deployment, nodes, state)
    elif host.awaits:
        yield Note("deferred", subject, f"it starts after {host.awaits}")
    elif obstacles := [*elsewhere, *_obstacles(host, deployment, nodes)]:
        yield from obstacles
    else:
        if deployment.job.settings.deepspeed and _gpus(host, deployment.job):
            yield from toolkit.for_deepspeed(host)
        yield from _installation(host, deployment, nodes)
        yield file(
            job.start_token,
            f"{deployment.token}\n",
            f"tells the supervisor to start {subject}",
            stage="start",
        )
        yield from running(job.unit, "runs the job, and resumes it after a reboot", stage="start")


def _left_running(host: Host, deployment: Deployment, nodes: list[str], state: str) -> Iterator[Item]:
    job = JobPaths(deployment.name)
    if obstacles := list(_obstacles(host, deployment, nodes)):
        # A restart has to know before it stops the job.
        yield from obstacles if deployment.command == "restart" else ()
        return
    wanted = {
        item.key: item.state for item in _installation(host, deployment, nodes) if isinstance(item, Resource)
    }
    spec, code = key("file", job.spec), key("upload", job.code)
    deployed_spec = host.owned[spec]["written"] if spec in host.owned else None
    if wanted[code] != host.snapshot.state_of(code) or wanted[spec] != deployed_spec:
        remedy = "`hostprep job restart JOBFILE` deploys them and goes on from the last checkpoint."
        yield Note(
            "held",
            f"job {deployment.name}",
            f"it is {state}, and its files have changed since its start",
            remedy,
        )
    elif state in ("stopped", "failed"):
        remedy = "`hostprep job start JOBFILE` resumes it."
        yield Note("held", f"job {deployment.name}", f"it is {state}, and apply never restarts a job", remedy)


def _obstacles(host: Host, deployment: Deployment, nodes: list[str]) -> Iterator[Note]:
    subject, layout = f"job {deployment.name}", Layout.of(deployment.job, host.config)
    is_ours = host.config.training.enabled and layout.user == host.config.training.user
    if not is_ours and layout.user not in host.snapshot[accounts]:
        yield Note(
            "error",
            subject,
            f"there is no user {layout.user} on this host",
            "Correct `user:` in the job file.",
        )
    if layout.python and host.snapshot.state("interpreter", layout.python) is None:
        remedy = "`python:` names an interpreter on the node; use `requirements:` to have one built."
        yield Note("error", subject, f"there is no {layout.python} on this host", remedy)
    yield from filter(None, (absent_volume(host, path) for path in (layout.workdir, layout.output_dir)))
    state_dir = host.snapshot.state("directory", JobPaths(deployment.name).state_dir)
    if state_dir and state_dir["owner"] != layout.user:
        remedy = "`hostprep job remove` it, chown its working and output folders, and start it again."
        yield Note("error", subject, f"it has run as {state_dir['owner']}, who owns its files", remedy)
    if len(nodes) > 1:
        host.cluster.require_network()
        if host.cluster.no_network or nodes[0] not in host.cluster.peers:
            yield Note("error", subject, f"no cluster address is known for {nodes[0]}", NAME_THE_NETWORK)
    for other, status in host.snapshot[jobs].items():
        if (
            other != deployment.name
            and status["output_dir"] == layout.output_dir
            and status["state"] == "running"
        ):
            yield Note(
                "error",
                subject,
                f"job {other} is writing to {layout.output_dir}",
                "Give it another output_dir.",
            )
    try:
        _gpus(host, deployment.job)
    except GpusUnusableError as error:
        yield Note("error", subject, error.message, error.remedy)


def _gpus(host: Host, job: Job) -> int:
    return usable_gpus(
        host.snapshot, (host.config.training.env | job.settings.env).get("CUDA_VISIBLE_DEVICES")
    )


def _proxy_variables(config: HostConfig) -> dict[str, str]:
    proxy, direct = config.packages.proxy, ",".join(config.packages.no_proxy)
    return {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": direct} if proxy else {}


def _installation(host: Host, deployment: Deployment, nodes: list[str]) -> Iterator[Item]:
    job, settings = JobPaths(deployment.name), deployment.job.settings
    layout, training = Layout.of(deployment.job, host.config), host.config.training
    owner = {"owner": layout.user, "group": host.group_of(layout.user)}
    program = paths.program(_digest(deployment.program))

    if layout.user == training.user:
        yield user_resource(layout.user)
    yield package("python3-psutil", "the supervisor keeps track of a job's processes with it")
    yield folder_for(host, layout.workdir, layout.user, "the job's working folder")
    if layout.output_dir.startswith(f"{training.runs}/") and layout.user == training.user:
        yield folder_for(host, training.runs, layout.user, "the user's folder for checkpoints and results")
    if not f"{layout.output_dir}/".startswith(f"{layout.workdir}/"):
        yield folder_for(host, layout.output_dir, layout.user, "the job's output")
    for folder in (paths.PROGRAMS, job.folder):
        yield Resource("directory", folder, _ROOT_FOLDER, "hostprep's own files")
    yield Resource("directory", job.state_dir, {"mode": "0755", **owner}, "the supervisor's state")
    yield Resource(
        "upload",
        program,
        _digest(deployment.program),
        "the supervisor",
        details={"mode": "0644", "owner": "root"},
    )
    private = {"mode": "0400", "owner": layout.user}
    yield Resource("upload", job.code, _digest(deployment.code), "the job's folder", details=private)
    if settings.secrets:
        why = "their values come from your environment"
        yield Resource("secrets", job.secrets, sorted(settings.secrets), why, always=True, details=private)

    python = layout.python
    if deployment.job.requirements is not None:
        name = environment_name(deployment.job.requirements, host.snapshot[system]["python"])
        environment, python = f"{paths.ENVIRONMENTS}/{name}", f"{paths.ENVIRONMENTS}/{name}/bin/python"
        yield from (
            package(name, "builds the job's environment") for name in ("python3-venv", "python3-packaging")
        )
        details = {
            "requirements": "".join(f"{line}\n" for line in deployment.job.requirements),
            "marker": paths.ENVIRONMENT_MARKER,
            "variables": _proxy_variables(host.config),
        }
        yield Resource("environment", environment, "built", "the job's requirements", details=details)
    assert python is not None

    placement = Placement(
        hosts=nodes,
        rank=nodes.index(host.name),
        main_address=host.cluster.peers[nodes[0]]["address"] if len(nodes) > 1 else "127.0.0.1",
        gpus=_gpus(host, deployment.job),
        python=python,
        workdir=layout.workdir,
        output_dir=layout.output_dir,
        state_dir=job.state_dir,
        code_archive=job.code,
        secrets_file=job.secrets if settings.secrets else None,
    )
    spec = file_state(job_spec(deployment.job, placement).dumps(), "0400", **owner)
    yield Resource("file", job.spec, spec, "what the supervisor runs", "job")
    unit = render(
        "hostprep-job.service.j2",
        name=deployment.name,
        layout=layout,
        program=program,
        training=training,
        environment_file=ENVIRONMENT_FILE,
        stop_timeout=settings.stop_timeout,
        gave_up=EXIT_GAVE_UP,
    )
    yield file(job.unit_file, unit, "the job's unit", stage="job", reloads=("systemd",))
