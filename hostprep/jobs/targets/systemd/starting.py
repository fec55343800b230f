"""Whether a command starts a job on a node. A job that has been started is left as it is."""

from collections.abc import Iterator
from contextlib import suppress

from hostprep.config.schema import HostConfig
from hostprep.errors import HostprepError, UnsupportedError
from hostprep.jobs.file.trial_folders import swept_folder
from hostprep.jobs.fitting import files_on_node
from hostprep.jobs.targets.systemd.compilers import compiler_reads, compilers
from hostprep.jobs.targets.systemd.deployment import (
    STARTS_FROM,
    Deployment,
    NodeLayout,
    configured_place,
)
from hostprep.jobs.targets.systemd.installation import RCLONES, installation
from hostprep.jobs.targets.systemd.obstacles import DOCKER, kept_place, obstacles_on, warnings_on
from hostprep.jobs.targets.systemd.volumes import lost_folders, missing_volumes, waits_for_volume
from hostprep.node.probe.records import jobs, removed_jobs
from hostprep.node.probe.system import system
from hostprep.protocol import paths
from hostprep.protocol.assignment import Assignment, placed
from hostprep.protocol.changes import State, key
from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.snapshot import NotReadError
from hostprep.provision.environments import ENVIRONMENT_READS
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import Item, Note, Resource, file, keys, program_path, running, unit_keys
from hostprep.provision.topics.driver.present import is_working, loaded_version
from hostprep.provision.topics.shared.place import shared_in

# Fields of a job.json that only follow from others, or from the job's history.
_DERIVED = (
    *("peer_key_file", "can_resume", "offloads_optimizer", "assignments", "job_file", "replacements"),
    *("host", "deployment", "addresses", "template", "rank_mark", "code_digest", "spares"),
)


def _as_started(host: Host) -> Iterator[Item]:
    """Every started job's unit and description stay as they were deployed, whoever started it."""
    for name, status in host.snapshot.get(jobs, {}).items():
        if status["is_paused"] and host.awaits:
            yield Note("deferred", f"job {name}", f"it stays paused until after {host.awaits}")
        elif status["is_paused"] and loaded_version(host) and not is_working(host):
            yield Note("waiting", f"job {name}", "it stays paused while the driver does not answer")
        elif status["is_paused"]:
            yield Resource("resume", name, "running", "an apply paused it", "start", found="paused")
        for path in (JobPaths(name).spec, JobPaths(name).unit_file, JobPaths(name).volumes_unit_file):
            if owned := host.owned.get(key("file", path)):
                reloads = () if path == JobPaths(name).spec else ("systemd",)
                yield Resource("file", path, owned["written"], "as the job was started", "job", reloads)


# A job that is being deployed outranks the record of how it was last deployed.
STARTED_JOBS = Part(
    "job", lambda _: True, lambda _: (), _as_started, is_workload=True, is_default=True, subject="job files"
)


def job_part(deployment: Deployment, nodes: list[str], elsewhere: list[Note]) -> Part:
    """`nodes` are the job's in rank order; `elsewhere` is what keeps it from starting on other hosts."""

    def reads(config: HostConfig) -> list[str]:
        job = JobPaths(deployment.name)
        places = [configured_place(deployment.name, config), *deployment.places.values()]
        of_places = (
            name
            for place in places
            for name in _reads_of(config, deployment, NodeLayout.of(deployment.job, place))
        )
        shared = shared_in(config)
        shared_runs = deployment.shared_runs or (shared and f"{shared.mount}/runs")
        return [
            *dict.fromkeys(of_places),
            *keys("directory", f"{config.training.runs}/{deployment.name}", config.training.datasets),
            *keys("directory", config.training.huggingface),
            *([key("directory", f"{shared_runs}/{deployment.name}")] if shared_runs else []),
            *keys("package", "python3-psutil", "rclone"),
            *keys("directory", paths.PROGRAMS, job.folder, job.state_dir, config.training.runs),
            *keys("upload", job.code, program_path(deployment.program)),
            *keys("file", job.spec, job.unit_file, job.volumes_unit_file, job.start_token),
            *unit_keys(job.unit),
            key("secrets", job.secrets),
            key("peer_key", job.peer_key),
            *keys("interpreter", DOCKER, *RCLONES),
            *ENVIRONMENT_READS,
        ]

    def wants(host: Host) -> Iterator[Item]:
        if host.name in nodes:
            return _job(host, deployment, nodes, elsewhere)
        return _spare(host, deployment, nodes, elsewhere) if host.name in deployment.pool.spares else iter(())

    return Part(deployment.part, lambda _: True, reads, wants, is_workload=True, subject=deployment.subject)


def _reads_of(config: HostConfig, deployment: Deployment, layout: NodeLayout) -> list[str]:
    return [
        key("user", layout.user),
        *keys("directory", *layout.folders, *filter(None, [swept_folder(layout.output_dir)])),
        *keys("file", *files_on_node(deployment.job, layout.output_dir)),
        *keys("interpreter", *layout.interpreters),
        *compiler_reads(config, deployment.job, layout),
    ]


def _job(host: Host, deployment: Deployment, nodes: list[str], elsewhere: list[Note]) -> Iterator[Item]:
    subject, job = deployment.subject, JobPaths(deployment.name)
    if not host.snapshot[system]["systemd"]:
        raise UnsupportedError(
            "systemd is not running here; run the job in the foreground with `hostprep job run`"
        )
    with suppress(NotReadError):
        host.snapshot[removed_jobs]  # raises for a damaged record, which may be of a finished job
    status = host.snapshot[jobs].get(deployment.name)
    state = status["state"] if status else "pending"
    just_started = status is not None and status["start_token"] == deployment.token and state != "pending"
    if state == "pending" and deployment.held and not (elsewhere or (status and status["is_paused"])):
        yield deployment.held
        return
    yield from kept_place(host, deployment)
    if just_started or state in STARTS_FROM[deployment.command]:
        yield from warnings_on(host, deployment)
        yield from (note for note in deployment.remarks if not note.is_failure and host.name == nodes[0])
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
    elif missing := _missing_volumes(host, deployment):
        yield from missing
    elif obstacles := [*elsewhere, *obstacles_on(host, deployment, nodes)]:
        yield from obstacles
    else:
        yield from compilers(host, deployment)
        yield from installation(host, deployment, nodes)
        yield file(
            job.start_token,
            f"{deployment.token}\n",
            f"tells the supervisor to start {subject}",
            stage="start",
        )
        yield from running(job.unit, "runs the job, and resumes it after a reboot", stage="start")


def _spare(host: Host, deployment: Deployment, nodes: list[str], elsewhere: list[Note]) -> Iterator[Item]:
    """It never keeps the job from starting, and its nodes tell of whatever does."""
    others = [
        *elsewhere,
        *deployment.remarks,
        *(note for notes in deployment.unready.values() for note in notes),
    ]
    if deployment.held or not deployment.pool.is_open or any(note.is_failure for note in others):
        return
    try:
        unlike = deployment.unlike.get(host.name)
        items = [Note("error", "", unlike)] if unlike else list(_job(host, deployment, nodes, []))
    except HostprepError as error:
        items = [Note("error", "", error.message, error.remedy)]
    if problem := next((item for item in items if isinstance(item, Note) and item.is_failure), None):
        yield Note("warning", deployment.subject, f"it cannot be a spare: {problem.reason}", problem.remedy)
    else:
        yield from items


def _missing_volumes(host: Host, deployment: Deployment) -> list[Note]:
    others = [note for name, notes in deployment.unready.items() if name != host.name for note in notes]
    return list(missing_volumes(host, deployment)) or others[:1]


def _left_running(host: Host, deployment: Deployment, nodes: list[str], state: str) -> Iterator[Item]:
    job, lacks_volume = JobPaths(deployment.name), waits_for_volume(host.snapshot[jobs].get(deployment.name))
    if obstacles := list(missing_volumes(host, deployment)) or list(obstacles_on(host, deployment, nodes)):
        # A restart has to know before it stops the job, and so has a start that forces a waiting one.
        is_forced = state == "waiting" and Start.of(deployment.token).force
        if deployment.command == "restart" or is_forced or (lacks_volume and deployment.command == "start"):
            yield from obstacles
        return
    resources = [item for item in installation(host, deployment, nodes) if isinstance(item, Resource)]
    if lacks_volume:
        folders = [resource for resource in resources if resource.kind == "directory"]
        yield from lost_folders(host, folders, deployment.layout_on(host).workdir)
    wanted = {resource.key: resource.state for resource in resources}
    spec, code = key("file", job.spec), key("upload", job.code)
    command_line = deployment.job.overrides.command_line
    deployed_spec = host.owned[spec]["written"] if spec in host.owned else None
    hosts = nodes if deployment.pool.spares else host.snapshot[jobs][deployment.name]["hosts"]
    if wanted[code] != host.snapshot.state_of(code) or _differs(wanted[spec], deployed_spec, hosts):
        remedy = f"{command_line('restart')} deploys them and goes on from the last checkpoint."
        yield Note(
            "held",
            deployment.subject,
            f"it is {state}, and its files have changed since its start",
            remedy,
        )
    elif state in ("stopped", "failed"):
        remedy = f"{command_line('start')} resumes it."
        yield Note("held", deployment.subject, f"it is {state}, and apply never restarts a job", remedy)


def _differs(wanted: State, deployed: State, hosts: list[str]) -> bool:
    """Of two job.json, whichever release wrote them. `hosts` have the job's ranks now."""
    if wanted is None or deployed is None:
        return True
    new, old = (JobSpec.loads(each["content"], "job.json") for each in (wanted, deployed))
    old = placed(old, Assignment(old.deployment, 0, hosts), new.addresses)
    return any(value != vars(old)[name] for name, value in vars(new).items() if name not in _DERIVED)
