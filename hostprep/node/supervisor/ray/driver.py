"""An exported job's entry point, which hands its ranks to Ray Train and waits for the job's end."""

import argparse
import os
import tempfile
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hostprep.errors import HostprepError
from hostprep.node.supervisor import only_supervisor
from hostprep.node.supervisor.failure import ASKED_TO_STOP, Failure
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.ray.coordinator import Coordinator
from hostprep.node.supervisor.ray.worker import WorkerConfig, work
from hostprep.node.supervisor.signals import StopRequest
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec, Start
from hostprep.protocol.job_state import End
from hostprep.protocol.ray_export import START_VARIABLE, STOP_MARGIN_SECONDS, RayExport
from hostprep.protocol.recipe_settings import RAY_CLUSTER_VARIABLE
from hostprep.wording import counted

_SUBMITTED = "RAY_JOB_CONFIG_JSON_ENV_VAR"


class _SeesTheNodesGpus(Backend):  # type: ignore[misc]
    """NCCL needs that for its fast paths. The ranks make their own process group."""

    share_cuda_visible_devices = True


@dataclass
class _Ranks(BackendConfig):  # type: ignore[misc]
    backend_cls = _SeesTheNodesGpus


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description="Run the job on Ray Train from its newest sound checkpoint.")
    add = parser.add_argument
    add("--from-step", type=int, metavar="N", help="go back to this checkpoint; 0 begins anew")
    add("--force", action="store_true", help="pass over the job's `requires`")
    add("--accept-changes", action="store_true", help="go on although the settings changed")
    options = parser.parse_args()
    try:
        return _run(folder, Start(os.environ.get(START_VARIABLE) or uuid.uuid4().hex, **vars(options)))
    except ray.exceptions.RayActorError:
        say("the actor that coordinates the workers has died; submit the job again, and it resumes")
        return EXIT_GAVE_UP
    except (HostprepError, OSError) as error:
        why = Failure.of_refusal(error)
        say(f"{why.reason}. {why.remedy}".strip())
        return EXIT_GAVE_UP


def _run(folder: Path, start: Start) -> int:
    description, home = RayExport.read(folder), str(Path.home())
    ray.init(runtime_env=None if _SUBMITTED in os.environ else {"working_dir": str(folder)})
    on_gpus, workers = _shape(description)
    spec = description.spec(on_gpus, home)
    each = {"GPU": description.gpus_each} if on_gpus else {"CPU": 1}
    needed = Counter({resource: workers * count for resource, count in each.items()})
    if RAY_CLUSTER_VARIABLE in spec.env:
        needed["CPU"] += 1  # for Ray Data's tasks
    for resource, count in needed.items():
        if (there := ray.cluster_resources().get(resource, 0)) < count:
            say(f"WARNING: it waits until Ray has {counted(count, resource)}; now it has {there:g}")
    if start.from_step and not spec.runtime:
        raise HostprepError("--from-step needs the runtime", "Remove `runtime: false`.")
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    coordinator = ray.remote(num_cpus=0, scheduling_strategy=here)(Coordinator).remote(_secrets(spec))
    os.makedirs(spec.state_dir, exist_ok=True)
    with only_supervisor(spec), tempfile.NamedTemporaryFile(dir=spec.state_dir, prefix="driver-") as mark:
        config = WorkerConfig(description, on_gpus, home, start.token, mark.name, coordinator)
        trainer = DataParallelTrainer(
            work,
            train_loop_config={"worker": config},
            backend_config=_Ranks(),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=on_gpus, resources_per_worker=each),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=str(Path(spec.state_dir).with_name("ray")),
                failure_config=FailureConfig(max_failures=-1),  # the first worker counts `retries`
            ),
        )
        say(f"starting {spec.name} on {counted(workers, 'worker')}, {'with' if on_gpus else 'without'} GPUs")
        phase, why = _wait_for_end(trainer, config, spec)
    say(f"{spec.name} {why.as_ending(phase)}")
    # Ray would list a half-trained job as a success, unless it was Ray that stopped it.
    return EXIT_GAVE_UP if phase == "failed" else int(phase == "stopped" and _SUBMITTED in os.environ)


def _shape(description: RayExport) -> tuple[bool, int]:
    """Whether the workers get GPUs, and how many workers there are."""
    counts = (int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])
    gpus = min(filter(None, counts), default=0)
    on_gpus = bool(gpus) if description.on_gpus is None else description.on_gpus
    if description.on_gpus is None and not gpus:
        say("WARNING: Ray has no GPU now. If it starts GPU nodes on demand, export the job with --gpus.")
    return on_gpus, description.nodes * (description.processes or (gpus if on_gpus and gpus else 1))


def _secrets(spec: JobSpec) -> dict[str, str]:
    names = [*spec.secrets, *filter(None, [spec.webhook])]
    if missing := [name for name in names if not os.environ.get(name)]:
        raise HostprepError(
            f"the secret {missing[0]} is not set on Ray's head node",
            "Export it there before `ray start`. On KubeRay, add it to the job's Secret.",
        )
    return {name: os.environ[name] for name in names}


def _wait_for_end(trainer: Any, config: WorkerConfig, spec: JobSpec) -> tuple[End, Failure]:
    # In a thread, or Ray Train would answer a Ctrl-C by killing the ranks before they have saved.
    training = threading.Thread(target=trainer.fit, daemon=True)
    deadline = None
    with StopRequest().on_signals() as stop:
        training.start()
        while training.is_alive():
            training.join(1)
            if not stop.made:
                config.call("get", "ending")  # which raises if it is gone: no worker could go on
                continue
            if deadline is None:
                deadline = time.monotonic() + spec.stop_timeout + STOP_MARGIN_SECONDS
            if not config.call("request_stop") or stop.at_once or time.monotonic() > deadline:
                break
    if ending := config.call("get", "ending"):
        return ending[0], ending[1]
    if stop.made:
        return "stopped", ASKED_TO_STOP
    return "failed", Failure("unknown", "Ray Train gave up; its reason is above")
