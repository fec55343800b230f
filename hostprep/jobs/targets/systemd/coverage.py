"""Which lost nodes a job's spares make up for, and whether a host can stand in for another."""

from collections.abc import Iterator, Sequence
from typing import Literal

from hostprep.jobs.file.resumability import can_resume
from hostprep.jobs.file.schema import Job
from hostprep.jobs.launch.spec import gpus_taken
from hostprep.jobs.targets.systemd.deployment import Deployment, gpus_on, is_on_own_disk
from hostprep.models.strategies import DDP
from hostprep.node.probe.storage import mounts
from hostprep.node.probe.system import system
from hostprep.node.system.mounts import holding
from hostprep.provision.host import Host
from hostprep.provision.resources import Note
from hostprep.provision.topics.shared.place import is_server, is_under, own_export, shared_in
from hostprep.wording import counted, duration_text, some_of

SHARE_OR_COPY = "Set checkpoints.copy_to, or use storage.shared."


def is_output_shared(host: Host, deployment: Deployment) -> bool | Literal["perhaps"]:
    """A container cannot tell whether its runtime gives other nodes the same folder."""
    output_dir = deployment.layout_on(host).output_dir
    if (deployment.shared and is_under(output_dir, deployment.shared)) or not is_on_own_disk(
        host, output_dir
    ):
        return True
    mount = holding(host.snapshot[mounts], output_dir)
    return "perhaps" if host.snapshot[system]["container"] and mount and mount["path"] != "/" else False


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
        which = "a node" + (f" other than {some_of(servers)}" if {*servers} & {*nodes} else "")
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
    job, output_dir = deployment.job, deployment.layout_on(host).output_dir
    settings, is_shared = job.settings, is_output_shared(host, deployment)
    if fixed := sorted({"MASTER_ADDR", "HOSTPREP_NODE_RANK"} & job.variables.keys()):
        yield "error", f"a spare changes {fixed[0]}, and `env` sets it", "Remove it from `env`."
    elif settings.resume is None and (can_resume(job) is False or not settings.runtime):
        yield "error", "a spare could not go on with it, since hostprep cannot resume it", "Add `resume:`."
    elif is_shared is True or (settings.checkpoints.copy_to and settings.resume != "self"):
        return
    elif settings.resume == "self":
        reason = f"a spare gets nothing that the command has saved in {output_dir}"
        yield "warning", reason, "The command has to find its checkpoint elsewhere, or it begins again."
    elif size > 1 and not is_sharded(job):
        reason = (
            "its checkpoints are neither shared nor copied, so a spare covers a loss only while another node "
            "has the whole checkpoint, as under DDP"
        )
        yield "warning", reason, SHARE_OR_COPY
    elif is_shared:
        yield "warning", f"a spare covers a loss only if all hosts have the same {output_dir}", SHARE_OR_COPY
    else:
        reason = f"no spare could go on with it, since a lost node takes its part of {output_dir} along"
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
