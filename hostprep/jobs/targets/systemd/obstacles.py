"""What keeps a job from starting on a node, and what is only worth a warning."""

from collections.abc import Iterator
from functools import partial

from hostprep.jobs.file.trial_folders import on_another_volume, swept_folder
from hostprep.jobs.gpus import GpusUnusableError
from hostprep.jobs.launch.spec import copy_target, gpus_taken
from hostprep.jobs.targets.systemd.copy_folder import copy_on_same_disk
from hostprep.jobs.targets.systemd.deployment import (
    Deployment,
    NodeLayout,
    gpus_on,
    indices_of,
    is_on_own_disk,
)
from hostprep.node.probe.records import jobs
from hostprep.node.probe.storage import lifetimes_in, mounts, real_path_in
from hostprep.node.probe.system import accounts
from hostprep.node.system.mounts import holding
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.paths import JobPaths
from hostprep.provision.host import Host
from hostprep.provision.resources import Note
from hostprep.provision.topics.network import NAME_THE_NETWORK
from hostprep.provision.topics.shared.place import is_under
from hostprep.provision.topics.volumes import missing_point

DOCKER = "/usr/bin/docker"


def lacks_on(host: Host, deployment: Deployment) -> Iterator[Note]:
    subject, layout = deployment.subject, deployment.layout_on(host)
    is_ours = host.config.training.enabled and layout.user == host.config.training.user
    if not (is_ours or deployment.inherits_user_on(host)) and layout.user not in host.snapshot[accounts]:
        yield Note(
            "error",
            subject,
            f"there is no user {layout.user} on this host",
            "Correct `user:` in the job file.",
        )
    if layout.interpreters and layout.python_on(host) is None:
        remedy = "`python:` names an environment on the node; use `requirements:` to have one built."
        yield Note("error", subject, f"there is no {' or '.join(layout.interpreters)} on this host", remedy)
    if deployment.job.settings.image and not host.snapshot.state("interpreter", DOCKER):
        remedy = "Set `containers: true` in hostprep.yaml, and run `hostprep apply`."
        yield Note("error", subject, "its image needs Docker, which this host lacks", remedy)


def obstacles_on(host: Host, deployment: Deployment, nodes: list[str]) -> Iterator[Note]:
    subject, layout = deployment.subject, deployment.layout_on(host)
    yield from (note for note in deployment.remarks if note.is_failure)
    yield from lacks_on(host, deployment)
    yield from copy_on_same_disk(host, deployment)
    yield from _off_the_swept_volume(host, deployment)
    state_dir = host.snapshot.state("directory", JobPaths(deployment.name).state_dir)
    if deployment.name in host.snapshot[jobs] and state_dir and state_dir["owner"] != layout.user:
        remedy = "`hostprep job remove` it, chown its working and output folders, and start it again."
        yield Note("error", subject, f"it has run as {state_dir['owner']}, who owns its files", remedy)
    if len(nodes) > 1 or deployment.pool.spares:
        host.cluster.require_network()
        needed = [nodes[0], *([host.name] if deployment.pool.spares else [])]
        if unknown := [name for name in needed if host.cluster.no_network or name not in host.cluster.peers]:
            yield Note("error", subject, f"no cluster address is known for {unknown[0]}", NAME_THE_NETWORK)
    try:
        gpus = gpus_taken(deployment.job.settings, gpus_on(host, deployment.job))
    except GpusUnusableError as error:
        gpus = []
        yield Note("error", subject, error.message, error.remedy)
    for other, status in host.snapshot[jobs].items():
        if other == deployment.name or not (status["state"] in ACTIVE or status["is_paused"]):
            continue
        if status["output_dir"] == layout.output_dir:
            reason = f"job {other} is writing to {layout.output_dir}"
            yield Note("error", subject, reason, "Give it another output_dir.")
        is_behind = status.get("is_queued", False)
        # A spare holds no GPU, and is only not ready while another job does.
        if status.get("is_spare") or host.name not in nodes:
            continue
        if deployment.position or (deployment.keeps_turn and is_behind):
            continue
        if both := [gpu for gpu in indices_of(host, gpus) if gpu in indices_of(host, status["gpus"])]:
            command = "restart" if deployment.command == "restart" else "start"
            remedy = (
                f"Wait for it with `job {command} --queue`, stop it, or give each job its own with "
                "`env: {CUDA_VISIBLE_DEVICES: ...}`."
            )
            reason = f"job {other} {'is queued for' if is_behind else 'has'} GPU {', '.join(both)}"
            yield Note("error", subject, reason, remedy)


def _off_the_swept_volume(host: Host, deployment: Deployment) -> Iterator[Note]:
    """Beside a mount point, a trial would fill the disk that holds it."""

    def volume_of(path: str) -> str | None:
        mount = holding(host.snapshot[mounts], real_path_in(host.snapshot, path))
        return missing_point(host, path, even_by_hand=True) or (mount["path"] if mount else None)

    output_dir = deployment.layout_on(host).output_dir
    if (swept := swept_folder(output_dir)) and volume_of(swept) != volume_of(output_dir):
        error = on_another_volume(output_dir)
        yield Note("error", deployment.subject, error.message, error.remedy)


def kept_place(host: Host, deployment: Deployment) -> Iterator[Note]:
    kept = deployment.layout_on(host)
    # A job that has shrunk to one node stays in the shared folder, although nothing was configured anew.
    is_shared = (
        deployment.job.settings.nodes > 1 or deployment.place_on(host)["runs_dir"] == deployment.shared_runs
    )
    configured = NodeLayout.of(deployment.job, deployment.new_place(host.config, is_shared))
    pairs = {
        "working folder": (kept.workdir, configured.workdir),
        "output folder": (kept.output_dir, configured.output_dir),
        "user": (kept.user, configured.user),
    }
    if told := [f"{what} {old} (not {new})" for what, (old, new) in pairs.items() if old != new]:
        is_local = kept == NodeLayout.of(deployment.job, deployment.new_place(host.config, is_shared=False))
        why = (
            "it began outside the shared folder"
            if is_local
            else "the configuration has changed since its first start"
        )
        reason = f"{why}, and it keeps its {', '.join(told)}"
        remedy = "To move its output, set `output_dir` in the job file. A job of another name begins afresh."
        yield Note("warning", deployment.subject, reason, remedy)


def warnings_on(host: Host, deployment: Deployment) -> Iterator[Note]:
    settings, layout = deployment.job.settings, deployment.layout_on(host)
    output_dir, copy_to = layout.output_dir, copy_target(settings, layout.workdir)
    # The server has the shared folder on its own disk, and the plan says that it must not be lost.
    is_shared = deployment.shared is not None and is_under(output_dir, deployment.shared)
    is_local, lifetimes = is_on_own_disk(host, output_dir) and not is_shared, lifetimes_in(host.snapshot)
    real = partial(real_path_in, host.snapshot)
    # Under DDP, hostprep resumes from whichever node is left.
    needs_each_node = settings.nodes > 1 and (deployment.job.uses_deepspeed or settings.resume)
    if lifetimes.found["mounts"] and (
        loss := lifetimes.job_loss(real(output_dir), copy_to and real(copy_to))
    ):
        yield Note("warning", deployment.subject, f"{output_dir} is on {loss}", lifetimes.job_remedy)
    elif (
        is_local
        and needs_each_node
        and not (settings.command or settings.checkpoints.copy_to or settings.spares)
    ):
        reason = f"one lost node loses the run, since {output_dir} is on this host's own disk"
        yield Note(
            "warning", f"job {settings.name}", reason, "Set checkpoints.copy_to, or use storage.shared."
        )
