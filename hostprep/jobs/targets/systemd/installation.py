"""The folders, files and unit that a job has on a node."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

from hostprep.assets import render
from hostprep.jobs.file.stored import stored
from hostprep.jobs.launch.spec import Placement, job_spec, with_template
from hostprep.jobs.targets.systemd.deployment import Deployment, gpus_on, indices_of, is_on_own_disk
from hostprep.jobs.targets.systemd.volumes import needed_paths
from hostprep.node.probe.storage import real_path_in
from hostprep.protocol import paths
from hostprep.protocol.changes import key
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.queue import QueueEntry, needs_of, unit_lines
from hostprep.provision.environments import environment_for
from hostprep.provision.host import Host
from hostprep.provision.resources import (
    CannotError,
    Item,
    Note,
    Resource,
    file,
    file_state,
    package,
    program_path,
    root_folder,
    upload,
)
from hostprep.provision.topics.training import folder_for, user_resource

RCLONES = ("/usr/bin/rclone", "/usr/local/bin/rclone")


def installation(host: Host, deployment: Deployment, nodes: list[str]) -> Iterator[Item]:
    job, settings = JobPaths(deployment.name), deployment.job.settings
    layout, training = deployment.layout_on(host), host.config.training
    owner = {"owner": layout.user, "group": host.group_of(layout.user)}
    program = program_path(deployment.program)

    if layout.user == training.user or deployment.inherits_user_on(host):
        yield user_resource(host, layout.user)
    yield package("python3-psutil", "the supervisor keeps track of a job's processes with it")
    yield _private_folder(host, deployment, layout.workdir, "the job's working folder")
    if layout.output_dir.startswith(f"{training.runs}/") and layout.user == training.user:
        yield folder_for(host, training.runs, layout.user, "the user's folder for checkpoints and results")
    if not f"{layout.output_dir}/".startswith(f"{layout.workdir}/"):
        yield _private_folder(host, deployment, layout.output_dir, "the job's output")
    if layout.copy_folder and not layout.copy_folder.startswith(f"{layout.workdir}/"):
        yield _private_folder(host, deployment, layout.copy_folder, "copies of the job's checkpoints")
    elif layout.copy_folder:
        raise CannotError(
            "checkpoints.copy_to is inside the job's folder", "Name a folder on another volume."
        )
    elif settings.checkpoints.copy_to and not any(host.snapshot.state("interpreter", at) for at in RCLONES):
        yield package("rclone", "copies the job's checkpoints")
    yield root_folder(paths.PROGRAMS, "hostprep's own files")
    own = {"mode": "0750", "owner": "root", "group": owner["group"]}
    yield Resource("directory", job.folder, own, "hostprep's own files")
    yield Resource("directory", job.state_dir, {"mode": "0700", **owner}, "the supervisor's state")
    yield upload(program, deployment.program, "the supervisor")
    private = {"mode": "0400", "owner": layout.user}
    yield upload(job.code, deployment.code, "the job's folder", **private)
    if settings.all_secrets:
        why = "their values come from your environment"
        details = private
        if holder := deployment.secrets_holder:
            why, details = f"their values come from {holder}", private | {"holder": holder}
        yield Resource("secrets", job.secrets, settings.all_secrets, why, always=True, details=details)
    pool, has_peers = deployment.pool, len(nodes) > 1 or bool(deployment.pool.spares)
    if has_peers:
        why, details = (
            "its supervisors sign their messages",
            private | {"holder": deployment.key_holder or ""},
        )
        yield Resource("peer_key", job.peer_key, "present", why, always=True, details=details)

    python = layout.python_on(host) if settings.image is None else settings.python or "python3"
    if deployment.job.requirements is not None:
        python, items = environment_for(
            host, deployment.job.requirements, deployment.locks, "the job's requirements"
        )
        yield from items
    assert python is not None

    placement = Placement(
        hosts=nodes,
        rank=nodes.index(host.name) if host.name in nodes else 0,
        main_address=host.cluster.peers[nodes[0]]["address"] if len(nodes) > 1 else "127.0.0.1",
        gpus=gpus_on(host, deployment.job),
        python=python,
        workdir=layout.workdir,
        output_dir=layout.output_dir,
        state_dir=job.state_dir,
        code_archive=job.code,
        secrets_file=job.secrets if settings.all_secrets else None,
        peer_key_file=job.peer_key if has_peers else None,
        datasets=training.datasets,
        inherited=list(training.env),
        # The node tells the job's place from this description.
        check_policy=replace(host.config.check_policy, runs_dir=deployment.place_on(host)["runs_dir"]),
        addresses=[host.cluster.peers[name]["address"] for name in nodes if name in host.cluster.peers]
        if len(nodes) > 1
        else [],
    )
    spec = replace(
        job_spec(deployment.job, placement),
        job_file=stored(deployment.job),
        code_digest=deployment.code_digest,
        host=host.name,
        deployment=pool.deployment,
        replacements=list(pool.replacements),
    )
    if has_peers:
        spec = with_template(_among_peers(spec, host, deployment), deployment.job, placement)
    entry = QueueEntry(position=deployment.position, needs=needs_of(spec, indices_of(host, spec.gpus)))
    described = file_state(spec.dumps(), "0400", **owner)
    yield Resource("file", job.spec, described, "what the supervisor runs", "job")
    needed = [
        at for path in needed_paths(host, deployment) for at in (path, real_path_in(host.snapshot, path))
    ]
    unit = render("hostprep-volumes.service.j2", name=deployment.name, folders=needed, program=program)
    why = "has the job's volumes mounted, and keeps them until it has saved"
    yield file(job.volumes_unit_file, unit, why, stage="job", reloads=("systemd",))
    unit = render(
        "hostprep-job.service.j2",
        name=deployment.name,
        layout=layout,
        program=program,
        training=training,
        environment_file=paths.JOB_VARIABLES,
        stop_timeout=settings.stop_timeout,
        gave_up=EXIT_GAVE_UP,
        queue_entry=unit_lines(entry),
        hold=job.hold,
        container=settings.image and paths.container(job.state_dir),
    )
    yield file(job.unit_file, unit, "the job's unit", stage="job", reloads=("systemd",))


def _among_peers(spec: JobSpec, host: Host, deployment: Deployment) -> JobSpec:
    pool = deployment.pool
    known = {**pool.addresses, **{name: peer["address"] for name, peer in host.cluster.peers.items()}}
    grace = {"replace": deployment.job.settings.deadlines.replace} if pool.spares else {}
    return replace(
        spec,
        addresses={name: known[name] for name in (*spec.hosts, *pool.spares) if name in known},
        spares=list(pool.spares),
        by_hand=list(pool.by_hand),
        spares_port=pool.port,
        deadlines=spec.deadlines | grace,
    )


def _private_folder(host: Host, deployment: Deployment, path: str, why: str) -> Item:
    """Closed to other users, unless somebody else made it or it serves more than this job."""
    place, user, training = deployment.place_on(host), deployment.layout_on(host).user, host.config.training
    folder, now = folder_for(host, path, user, why), host.snapshot.state("directory", path)
    owned = host.owned.get(key("directory", path))
    is_named_after_it = path in (place["workdir"], posixpath.join(place["runs_dir"], deployment.name))
    is_the_jobs = (
        # On a file server, root may have no right to change a folder that the user made.
        (is_named_after_it and is_on_own_disk(host, path))
        or now is None
        or now["owner"] != user  # an empty one of root's, which it takes over
        or (owned is not None and owned["part"] == deployment.part)
    )
    is_common = path in (training.root, place["runs_dir"], training.datasets, training.huggingface)
    if isinstance(folder, Note) or is_common or not is_the_jobs:
        return folder
    # A group that is not the user's own, such as `users`, has other members.
    closed = 0o027 if folder.state["group"] == user else 0o077
    return replace(folder, state=folder.state | {"mode": f"{int(folder.state['mode'], 8) & ~closed:04o}"})
