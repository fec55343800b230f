"""The hook around transformers.Trainer.train(): checks the launch and decides where to resume."""

import atexit
import functools
import multiprocessing
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from .callback import HostprepCallback
from .channel import DEVICE_VARIABLE
from .checkpoints import Checkpoints
from .local_storage import save_on_each_node
from .manifest import RefusalError
from .ranks import TorchRanks
from .reporter import Reporter
from .resume import choose_step

_GLOO_SETTLES_SECONDS = 1
_train_calls: Counter[Path] = Counter()


def hook_trainer(module: Any) -> None:
    for needed in ("train", "_save_checkpoint", "get_batch_samples"):
        if not hasattr(module.Trainer, needed):
            raise AttributeError(f"this version of Trainer has no {needed}()")
    original = module.Trainer.train
    # A data loader's worker may import Trainer too.
    if multiprocessing.parent_process() is None:
        Reporter().offer_stacks()

    @functools.wraps(original)
    def train(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **named: Any
    ) -> Any:
        reporter = Reporter()
        if trial is not None:
            reporter.say(
                "WARNING: the trials of a hyperparameter search are not sealed, resumed or saved on stop"
            )
            return original(self, resume_from_checkpoint, trial, *more, **named)
        reporter.beat("start")
        try:
            callback, start = _prepare(self, resume_from_checkpoint, reporter)
        except RefusalError as refusal:
            reporter.report.refusal = str(refusal)
            reporter.end("refused")
        callback.attach()
        try:
            return original(self, start, trial, *more, **named)
        finally:
            callback.detach()
            reporter.report.stage, reporter.report.activity = "trained", None
            reporter.send()

    module.Trainer.train = train


def _prepare(trainer: Any, asked: Any, reporter: Reporter) -> tuple[HostprepCallback, Any]:
    """The callback for this call, and what to pass as resume_from_checkpoint."""
    _check_launch(trainer, reporter)
    if trainer.args.device.type == "cpu" and trainer.args.world_size > 1 and not _train_calls:
        # gloo's threads need the GIL to let go of the last collective's tensors, and abort the process
        # if Python has begun to shut down by then.
        atexit.register(time.sleep, _GLOO_SETTLES_SECONDS)
    folder = Path(trainer.args.output_dir).resolve()
    checkpoints = Checkpoints(folder, TorchRanks(trainer.args.device))
    if len(checkpoints.sharers) < checkpoints.ranks.size:
        save_on_each_node(trainer, checkpoints, reporter)
    _train_calls[folder] += 1
    step, start = None, asked
    if _train_calls[folder] > 1:
        reporter.say(
            f"WARNING: train() runs again in {folder}, and cannot be resumed without a folder of its own"
        )
    elif (step := choose_step(checkpoints, reporter.say)) is not None:
        start = str(checkpoints.path(step))
        reporter.say(f"resuming from {start}")
    elif asked and asked is not True and Path(asked).resolve().parent != folder:
        reporter.say(f"starting from {asked}, as the script asks")
    else:
        start = None
        reporter.say(f"starting from step 0; checkpoints go to {folder}")
    return HostprepCallback(trainer, checkpoints, reporter, _train_calls[folder], step), start


def _check_launch(trainer: Any, reporter: Reporter) -> None:
    args = trainer.args
    launched = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else args.world_size
    if args.world_size != launched:
        raise RefusalError(
            f"{launched} processes were launched, but Trainer counts {args.world_size}, so each would train "
            "alone. Install a build of torch that can use this node's GPUs, or pass use_cpu=True."
        )
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and not trainer.is_deepspeed_enabled:
        raise RefusalError(
            "the job asks for DeepSpeed, but Trainer did not enable it. "
            "Remove ACCELERATE_USE_CPU from the job's environment, or `deepspeed` from the job."
        )
    engine = "DeepSpeed" if trainer.is_deepspeed_enabled else "Trainer"
    reporter.say(f"{engine} runs {launched} rank{'s' if launched > 1 else ''} on {args.device.type}")
    if os.environ.get(DEVICE_VARIABLE) == "gpu" and args.device.type == "cpu" and not args.use_cpu:
        reporter.say("WARNING: this node has a GPU, but the job's torch cannot use it")
    if args.save_strategy == "no":
        reporter.say("WARNING: save_strategy is 'no', so a crash loses all steps since the last clean stop")
    elif args.save_only_model:
        reporter.say("WARNING: save_only_model is set, so a crash loses the optimizer's state")
