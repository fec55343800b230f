"""What a Trainer and a Loop have in common: both train through an Accelerator."""

import os
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.variables import DEVICE_VARIABLE
from hostprep.runtime.adapters.accelerate.cpu import wants_deepspeed
from hostprep.runtime.adapters.compatibility import warn_if_untested
from hostprep.runtime.adapters.deepspeed.engine import use_local_storage, zero3_shard
from hostprep.runtime.adapters.deepspeed.resharding import universal
from hostprep.runtime.adapters.torch.observers import was_loaded
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.run.framework import Framework
from hostprep.runtime.session import Session


class AcceleratorFramework(Framework):
    accelerator: Any
    shard_of = staticmethod(zero3_shard)
    was_loaded = staticmethod(was_loaded)
    resharded = staticmethod(universal)

    def new_session(self, wants_cpu: bool, wants_fsdp: bool) -> Session:
        try:
            _check_launch(self.accelerator, wants_cpu, wants_fsdp)
            return Session(self)
        except RefusalError as refusal:
            this_rank().refuse(refusal)

    def save_on_each_node(self, checkpoints: Checkpoints) -> None:
        """Each node can then resume only from what it wrote itself."""
        accelerator = self.accelerator
        folder, kind = checkpoints.folder, accelerator.distributed_type.value
        if kind == "FSDP":
            raise RefusalError(
                f"FSDP resumes only from a folder that all nodes share, and they do not share {folder}. "
                "Use shared storage, or `deepspeed: zero3`."
            )
        firsts = checkpoints.ranks.gather(accelerator.is_local_main_process)
        if set(checkpoints.ranks.gather(sum(firsts[rank] for rank in checkpoints.sharers))) != {1}:
            raise RefusalError(
                f"only some of the ranks share {folder}. Use a folder that all nodes share, or a local one."
            )
        accelerator.project_configuration.save_on_each_node = True
        if kind == "DEEPSPEED":
            use_local_storage()


def _check_launch(accelerator: Any, wants_cpu: bool, wants_fsdp: bool) -> None:
    """Whether the ranks that were launched have become one job, on the devices that it was given."""
    count, kind = accelerator.num_processes, accelerator.distributed_type.value
    warn_if_untested("accelerate")
    if kind == "DEEPSPEED":
        warn_if_untested("deepspeed")
    if os.environ.get(DEVICE_VARIABLE) == "gpu" and accelerator.device.type == "cpu" and not wants_cpu:
        raise RefusalError(
            "this node has a GPU, but the job's torch cannot use it. Install a build that suits the GPU and "
            'its driver. To train on the CPUs, set `env: {CUDA_VISIBLE_DEVICES: ""}`.',
            "wrong-build",
        )
    launched = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else count
    if count != launched:
        raise RefusalError(
            f"{launched} processes were launched, but accelerate counts {count}, so each would train alone. "
            "Install a build of torch that can use this node's GPUs, or pass use_cpu=True."
        )
    if wants_deepspeed() and kind != "DEEPSPEED":
        raise RefusalError(
            "the job asks for DeepSpeed, but accelerate did not enable it. "
            "Remove ACCELERATE_USE_CPU from the job's environment, or `deepspeed` from the job."
        )
    if (wants_fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true") and kind != "FSDP" and count > 1:
        raise RefusalError(
            "the job asks for FSDP, but accelerate did not enable it, as it never does without a GPU. "
            "Use `deepspeed: zero3`, or leave FSDP out."
        )
    engine = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}.get(kind, "torch")
    this_rank().say(f"{engine} runs {count} {'ranks' if count > 1 else 'rank'} on {accelerator.device.type}")
