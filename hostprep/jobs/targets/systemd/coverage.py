"""Which lost nodes a job's spares make up for, and whether a host can stand in for another."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from hostprep.jobs.file.resumability import can_resume
from hostprep.jobs.file.schema import Job
from hostprep.jobs.launch.spec import gpus_taken
from hostprep.jobs.pausing import jobs_on
from hostprep.jobs.targets.systemd.deployment import Deployment, gpus_on, is_on_own_disk
from hostprep.models.strategies import DDP
from hostprep.node.probe.storage import mounts
from hostprep.node.probe.system import system
from hostprep.node.supervisor.copying.place_checks import folder_named_in
from hostprep.node.system.mounts import holding
from hostprep.provision.host import Host
from hostprep.provision.resources import Note
from hostprep.provision.topics.shared.place import is_server, is_under, own_export, shared_in
from hostprep.wording import counted, duration_text, some_of

_FIRST = "the loss of its first node"
SHARE_OR_COPY = "Set checkpoints.copy_to, or have it save in a shared folder, such as that of storage.shared."


def is_shared(host: Host, deployment: Deployment, path: str) -> bool | Literal["perhaps"]:
    """A container cannot tell whether its runtime gives other nodes the same folder."""
    if (deployment.shared and is_under(path, deployment.shared)) or not is_on_own_disk(host, path):
        return True
    mount = holding(host.snapshot[mounts], path)
    return "perhaps" if host.snapshot[system]["container"] and mount and mount["path"] != "/" else False


def _checkpoint_folder(host: Host, deployment: Deployment) -> str:
    """As far as the job file and an earlier launch tell."""
    settings, layout = deployment.job.settings, deployment.layout_on(host)
    status = jobs_on(host.snapshot).get(deployment.name)
    if option := settings.resume_option:
        pattern = re.sub(r"^\$\{?HOSTPREP_OUTPUT_DIR\}?", lambda _: layout.output_dir, option.checkpoints)
        named = posixpath.dirname(pattern)
    elif status and status["folders"] and status["output_dir"] == layout.output_dir:
        named = status["folders"][-1]
    else:
        named = folder_named_in(settings.args) or layout.output_dir
    return posixpath.normpath(posixpath.join(layout.workdir, named))


def is_sharded(job: Job) -> bool:
    return job.uses_deepspeed or job.strategy != DDP


def coverage(deployment: Deployment, nodes: list[str], hosts: Sequence[Host]) -> Iterator[Note]:
    """`hosts` are the nodes and spares that have answered."""
    pool, subject = deployment.pool, deployment.subject
    members = [host for host in hosts if host.name in nodes]
    if not (pool.spares and members):
        return
    notes = [
        Note(kind, subject, why, remedy) for kind, why, remedy in _gaps(deployment, members[0], len(nodes))
    ]
    yield from notes
    if any(note.is_failure for note in notes):
        return
    servers = [host.name for host in hosts if _serves(host, deployment)]
    for server in servers:
        reason = f"the loss of {server} is not covered, since it serves {deployment.shared}"
        yield Note("warning", subject, reason, "Let a host outside the job serve it, or use a bucket.")
    if automatic := [host for host in pool.spares if host not in pool.by_hand]:
        grace = deployment.job.settings.deadlines.replace
        when = f"is gone for {duration_text(grace)}, or " if grace else ""
        needed = {*servers} & {*nodes} | {nodes[0] for note in notes if note.reason.startswith(_FIRST)}
        which = "a node" + (f" other than {some_of(sorted(needed))}" if needed else "")
        yield Note(
            "chosen", subject, f"{' or '.join(automatic)} takes over when {which} {when}has bad hardware"
        )
    if pool.by_hand:
        reason = (
            f"{some_of(pool.by_hand)} will take over only at `hostprep job replace`: with as many spares as "
            "nodes, a cut link could leave two launches of one run"
        )
        most = f"{counted(len(nodes), 'node')} can have {counted(len(nodes) - 1, 'spare')}"
        yield Note("warning", subject, reason, f"A job on {most} that take over by themselves.")


def _gaps(
    deployment: Deployment, host: Host, size: int
) -> Iterator[tuple[Literal["error", "warning"], str, str]]:
    job, folder = deployment.job, _checkpoint_folder(host, deployment)
    settings, sharing = job.settings, is_shared(host, deployment, folder)
    if fixed := sorted({"MASTER_ADDR", "HOSTPREP_NODE_RANK"} & job.variables.keys()):
        yield "error", f"a spare changes {fixed[0]}, and `env` sets it", "Remove it from `env`."
    elif settings.resume is None and (can_resume(job) is False or not settings.runtime):
        yield "error", "a spare could not go on with it, since hostprep cannot resume it", "Add `resume:`."
    elif (
        size > 1
        and settings.resume_option
        and settings.checkpoints.copy_to
        and is_sharded(job)
        and not sharing
    ):
        reason = f"a spare gets only its own rank's shards into {folder}, and most loaders need all of them"
        yield "warning", reason, "Have it save in a shared folder, such as that of storage.shared."
    elif sharing is True or (settings.checkpoints.copy_to and settings.resume != "self"):
        return
    elif settings.resume == "self":
        reason = f"a spare gets nothing that the command has saved in {folder}"
        yield "warning", reason, "Unless it looks elsewhere, it begins again, or finds an old checkpoint."
    elif size > 1 and settings.resume_option and not (sharing or is_sharded(job)):
        yield (
            "warning",
            f"{_FIRST} is not covered, since {folder} is neither shared nor copied",
            SHARE_OR_COPY,
        )
    elif size > 1 and not is_sharded(job):
        reason = (
            "its checkpoints are neither shared nor copied, so a spare covers a loss only while another node "
            "has the whole checkpoint, as under DDP"
        )
        yield "warning", reason, SHARE_OR_COPY
    elif sharing:
        yield "warning", f"a spare covers a loss only if all hosts have the same {folder}", SHARE_OR_COPY
    else:
        reason = f"no spare could go on with it, since a lost node takes its part of {folder} along"
        yield "error", reason, f"{SHARE_OR_COPY} Or remove `spares`."


def _serves(host: Host, deployment: Deployment) -> bool:
    point = deployment.shared
    is_needed = point and any(is_under(folder, point) for folder in deployment.layout_on(host).folders)
    return bool(is_needed and shared_in(host.config) and (is_server(host) or own_export(host)))


def why_unlike(host: Host, node: Host, deployment: Deployment) -> str | None:
    """What keeps `host` from taking a rank like that of `node`."""
    job = deployment.job
    has, needs = (len(gpus_taken(job.settings, gpus_on(each, job))) for each in (host, node))
    if has != needs:
        return f"the job would have {counted(has, 'GPU')} on {host.name}, and has {needs} on {node.name}"
    output_dir, shared = deployment.layout_on(node).output_dir, shared_in(node.config)
    is_configured = shared is not None and is_under(output_dir, shared.mount)
    lacks_it = is_on_own_disk(host, output_dir) and not is_on_own_disk(node, output_dir)
    if not shared_in(host.config) if is_configured else lacks_it and not shared_in(host.config):
        return f"{host.name} does not share {output_dir}"
    return None
