"""What each Ray Train worker runs: one rank of the job, as a child process under hostprep's runtime."""

import json
import os
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.train import collective

from hostprep.errors import HostprepError
from hostprep.node.jobs import requirements
from hostprep.node.supervisor import devices, processes, workspace
from hostprep.node.supervisor.attempt import Attempt
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.ray.lead import Lead
from hostprep.node.supervisor.ray.peers import Peers
from hostprep.node.supervisor.ray.referee import Meeting
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.ray_export import CODE_ARCHIVE, RayExport
from hostprep.protocol.recipe_settings import RAY_CLUSTER_VARIABLE

_EXPORT = Path(__file__).parents[4]


@dataclass(frozen=True)
class Orders:
    """From the driver."""

    description: RayExport
    on_gpus: bool
    home: str
    token: str
    mark: str  # a file that the driver has made in the storage folder
    referee: Any


def work(config: dict[str, Orders]) -> None:
    orders, context = config["orders"], ray.train.get_context()
    rank, spec = context.get_world_rank(), orders.description.spec(orders.on_gpus, orders.home)
    peers = Peers(orders.referee, rank, spec)
    os.environ.update(peers.call("secrets"))
    spec = _of_this_rank(spec, context)
    lead = None
    if rank == 0:
        lead, meeting = _lead(spec, orders, peers)
        peers.call("call_meeting", meeting)
    collective.barrier()
    if (meeting := peers.call("meeting")) is None:
        return

    try:
        record = _get_ready(spec, orders, meeting, lead)
    except (HostprepError, OSError) as error:
        peers.call("tell_ending", rank, Failure.of_refusal(error))
    collective.barrier()
    if lead:
        os.unlink(meeting.mark)
    if not (endings := peers.listen().endings):
        peers.call("tell_ending", rank, _run(_in_the_group(spec, context, meeting), record, peers, lead))
    elif rank not in endings:
        peers.call("tell_ending", rank, Failure.of("peer"))
    if lead:
        lead.judge(context.get_world_size())


def _of_this_rank(spec: JobSpec, context: Any) -> JobSpec:
    gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name and spec.gpus]
    if (rank := context.get_world_rank()) == 0:
        return replace(spec, gpus=gpus, code_archive=str(_EXPORT / CODE_ARCHIVE))
    # Only the first rank of a node reports its progress, so only there can a deadline be judged.
    deadlines = {} if context.get_local_rank() else spec.deadlines
    state_dir = os.path.join(spec.state_dir, f"rank-{rank}")
    env = {"TORCH_EXTENSIONS_DIR": workspace.build_folder(spec)} | spec.env  # one rank compiles for all
    return replace(spec, gpus=gpus, state_dir=state_dir, env=env, deadlines=deadlines)


def _lead(spec: JobSpec, orders: Orders, peers: Peers) -> tuple[Lead | None, Meeting | None]:
    lead = None
    if not peers.call("admit_group"):
        return None, None
    try:
        _require_shared(orders.mark)
        _kill_orphans(spec)
        lead = Lead(spec, peers)
        if not lead.begin(orders.token):
            return None, None
        mark = Path(spec.output_dir, f".hostprep-{uuid.uuid4().hex}")
        mark.touch()
    except (HostprepError, OSError) as error:
        if lead:
            lead.end("failed", Failure.of_refusal(error))
        else:
            peers.call("give_verdict", "failed", Failure.of_refusal(error))
        return None, None
    return lead, Meeting(lead.record.state, ray.util.get_node_ip_address(), workspace.free_port(), str(mark))


def _get_ready(spec: JobSpec, orders: Orders, meeting: Meeting, lead: Lead | None) -> StateStore:
    for mark in (orders.mark, meeting.mark):
        _require_shared(mark)
    if not Start.of(orders.token).force:
        requirements.require(Machine(), spec.requires, spec.gpus, spec.output_dir)
    if lead:
        return lead.record
    os.makedirs(spec.state_dir, exist_ok=True)
    _kill_orphans(spec)
    workspace.install_runtime(spec)
    record = StateStore(spec)
    record.state = meeting.state
    return record


def _require_shared(mark: str) -> None:
    if not os.path.exists(mark):
        raise HostprepError(
            f"{os.path.dirname(mark)} on {ray.util.get_node_ip_address()} is not the folder that the other "
            "nodes see, so checkpoints would be lost when Ray moves a rank",
            "Mount one file system on the head and all workers, and export with --storage and an output_dir "
            "on it.",
        )


def _kill_orphans(spec: JobSpec) -> None:
    processes.kill_all(lambda: processes.orphans(spec.state_dir))


def _in_the_group(spec: JobSpec, context: Any, meeting: Meeting) -> JobSpec:
    world, local = context.get_world_size(), context.get_local_world_size()
    cluster = ray.get_runtime_context()
    env = spec.env | {
        "HOSTPREP_NODES": str(-(-world // local)),
        "HOSTPREP_NODE_RANK": str(context.get_node_rank()),
        "HOSTPREP_PROCESSES": str(local),
        "MASTER_ADDR": meeting.address if local < world else "127.0.0.1",
        "MASTER_PORT": str(meeting.port),
    }
    if RAY_CLUSTER_VARIABLE in env:
        env[RAY_CLUSTER_VARIABLE] = json.dumps([cluster.gcs_address, dict(cluster.runtime_env)])
    if local < world and env.get("GLOO_SOCKET_IFNAME") == "lo":
        del env["GLOO_SOCKET_IFNAME"]
    if world > 1 or "ACCELERATE_USE_DEEPSPEED" in env:
        ranks = {"RANK": context.get_world_rank(), "LOCAL_RANK": context.get_local_rank()}
        ranks |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": local, "GROUP_RANK": context.get_node_rank()}
        env |= {name: str(number) for name, number in ranks.items()}
    # Ray kills a worker without its children, and a rank that lived on would keep its GPU and save.
    return replace(spec, env=env, command=processes.mortal(spec.command))


def _run(spec: JobSpec, record: StateStore, peers: Peers, lead: Lead | None) -> Failure | None:
    gpus = devices.find(Machine(), spec.gpus, dict(os.environ) | spec.env)
    try:
        return (
            Attempt(spec, gpus, record, peers, peers.stop, peers.tick, lead.safeguards if lead else None)
            .run()
            .failure()
        )
    except (HostprepError, OSError) as error:
        return Failure.of_refusal(error)
