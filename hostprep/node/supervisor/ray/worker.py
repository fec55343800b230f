"""What each Ray Train worker runs: the lifecycle, for one rank of the job."""

import contextlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import ray
from ray.train import collective

from hostprep.errors import HostprepError
from hostprep.node.supervisor import workspace
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.launcher import ColdLauncher
from hostprep.node.supervisor.lifecycle import Lifecycle
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.rendezvous import Backend, MemberState, View
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import FILE_NAME, End, JobState
from hostprep.protocol.ray_export import CODE_ARCHIVE, RayExport
from hostprep.protocol.recipe_settings import RAY_CLUSTER_VARIABLE

_EXPORT = Path(__file__).parents[4]


@dataclass(frozen=True)
class WorkerConfig:
    description: RayExport
    on_gpus: bool
    home: str
    token: str
    mark: str  # a file that the driver has made in the storage folder
    coordinator: Any

    def call(self, method: str, *arguments: object) -> Any:
        return ray.get(getattr(self.coordinator, method).remote(*arguments))


def work(train_loop_config: dict[str, WorkerConfig]) -> None:
    config, context = train_loop_config["worker"], ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    group = collective.broadcast_from_rank_zero(None if rank else config.call("admit_group", size))
    if config.call("get", "ending"):
        return
    os.environ.update(config.call("get", "secrets"))
    spec = replace(config.description.spec(config.on_gpus, config.home), ignore_checks=["all"], builders=[])
    worker = _RayWorker(_of_this_rank(spec, context), config, context, group)
    try:
        ending = worker.supervise()
    except (HostprepError, OSError) as error:
        ending = "failed", Failure.of_refusal(error)
    # Once more, for a member that comes later or an end that the lifecycle has not seen.
    worker.exchange(MemberState("", *ending))
    if rank == 0:
        config.call("put", "ending", ending)
        with contextlib.suppress(OSError):
            worker.mark.unlink()


def _of_this_rank(spec: JobSpec, context: Any) -> JobSpec:
    gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name and spec.gpus]
    if (rank := context.get_world_rank()) == 0:
        return replace(spec, gpus=gpus, code_archive=str(_EXPORT / CODE_ARCHIVE))
    state_dir = os.path.join(spec.state_dir, f"rank-{rank}")
    env = {"TORCH_EXTENSIONS_DIR": workspace.build_folder(spec)} | spec.env  # one rank compiles for all
    return replace(spec, gpus=gpus, state_dir=state_dir, env=env)


class _RayWorker(MemberHost, Backend):
    """Its host, and its way to the table of members, which the coordinator holds."""

    def __init__(self, spec: JobSpec, config: WorkerConfig, context: Any, group: int) -> None:
        # Ray kills a worker without its children, and a rank that lived on would keep its GPU and save.
        super().__init__(spec, ColdLauncher(spec, dies_with_supervisor=True))
        self._config, self._context, self._group = config, context, group
        self.names = [f"rank {rank}" for rank in range(context.get_world_size())]
        self.rank = context.get_world_rank()
        self.role = "follower" if self.rank else "controller"
        self.mark = Path(spec.output_dir, f".hostprep-{Path(config.mark).name}-{group}")

    def supervise(self) -> tuple[End, Failure]:
        spec, token = self.spec, self._config.token
        _require_shared(self._config.mark)
        if self.rank:  # its state is rank 0's, at each launch
            os.makedirs(spec.state_dir, exist_ok=True)
            Path(spec.state_dir, FILE_NAME).unlink(missing_ok=True)
        store, lost = StateStore(spec, self.clock), None
        if self.rank == 0:
            Safeguards(spec, store).recover()
        if (store.state.start_token, store.state.phase) == (token, "running"):
            lost = Failure.of("killed", "Ray lost a worker")
        elif not store.start(token, "ray"):
            store.enter("running")  # a RayJob that is applied again has the same token
        store.save()
        return Lifecycle(self, store, backend=self).run(unpaid=lost)

    def exchange(self, member: MemberState) -> View:
        view, self.is_job_stopping = self._config.call("exchange", self._group, self.rank, member)
        # The runtime carries a stop from the first rank to the others, at the end of a step.
        self.stop.made = self.is_job_stopping and (self.rank == 0 or not self.spec.runtime)
        return cast(View, view)

    def is_shutting_down(self) -> bool:
        return False

    def prepare(self) -> None:
        (workspace.prepare if self.rank == 0 else workspace.install_runtime)(self.spec)

    def get_ready(self, state: JobState) -> None:
        if self.rank == 0:
            os.makedirs(self.spec.output_dir, exist_ok=True)
            self.mark.touch()
            self._config.call("put", "plan", (state, ray.util.get_node_ip_address(), workspace.free_port()))
        shared, self._address, self._port = self._config.call("get", "plan")
        vars(state).update(vars(shared), phase=state.phase)
        _require_shared(self.mark)

    def spec_for_launch(self) -> JobSpec:
        if self.rank == 0:
            self.mark.unlink(missing_ok=True)
        context, cluster = self._context, ray.get_runtime_context()
        world, local = context.get_world_size(), context.get_local_world_size()
        env = self.spec.env | {
            "HOSTPREP_NODES": str(-(-world // local)),
            "HOSTPREP_NODE_RANK": str(context.get_node_rank()),
            "HOSTPREP_PROCESSES": str(local),
            "MASTER_ADDR": self._address if local < world else "127.0.0.1",
            "MASTER_PORT": str(self._port),
        }
        if RAY_CLUSTER_VARIABLE in env:
            env[RAY_CLUSTER_VARIABLE] = json.dumps([cluster.gcs_address, dict(cluster.runtime_env)])
        if local < world and env.get("GLOO_SOCKET_IFNAME") == "lo":
            del env["GLOO_SOCKET_IFNAME"]
        if world > 1 or "ACCELERATE_USE_DEEPSPEED" in env:
            ranks = {"RANK": context.get_world_rank(), "LOCAL_RANK": context.get_local_rank()}
            ranks |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": local, "GROUP_RANK": context.get_node_rank()}
            env |= {name: str(number) for name, number in ranks.items()}
        # Only the first rank of a node reports its progress, so only there can a deadline be judged.
        return replace(self.spec, env=env, deadlines={} if context.get_local_rank() else self.spec.deadlines)


def _require_shared(mark: str | Path) -> None:
    if not os.path.exists(mark):
        raise HostprepError(
            f"{os.path.dirname(mark)} on {ray.util.get_node_ip_address()} is not the folder that the other "
            "nodes see, so checkpoints would be lost when Ray moves a rank",
            "Mount one file system on the head and all workers, and export with --storage and an output_dir "
            "on it.",
        )
