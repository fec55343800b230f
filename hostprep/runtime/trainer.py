"""The hook around transformers.Trainer.train(): checks the launch and decides where to resume."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import CallbackHandler

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import STAGES, step_of, steps_in
from hostprep.runtime.callback import HostprepCallback, saved_state
from hostprep.runtime.compatibility import Methods, mismatch, warn_if_untested
from hostprep.runtime.launch_check import check_launch
from hostprep.runtime.local_trainer import save_on_each_node
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.session import Session
from hostprep.runtime.trainer_record import TrainerCheckpoints, describe
from hostprep.runtime.versions import tested_requirement

_HOOKED: Methods = {
    "train": ("resume_from_checkpoint", "trial"),
    "_save_checkpoint": ("model", "trial"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "evaluate": None,
    "training_step": None,
    "get_batch_samples": None,
}
_UNHOOKED = "Its checkpoints are not sealed, it does not resume by itself, and a stop does not save."


def hook_trainer(module: Any) -> None:
    if problem := mismatch(module.Trainer, _HOOKED):
        this_rank().warn_once(
            f"cannot hook this Trainer: {problem}. {_UNHOOKED} "
            f"Install '{tested_requirement('transformers')}'."
        )
        return
    original = module.Trainer.train
    this_rank().sign_in("outside")

    @functools.wraps(original)
    def train(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **named: Any
    ) -> Any:
        if trial is not None:
            this_rank().warn_once(
                "the trials of a hyperparameter search are not sealed, resumed or saved on stop"
            )
            return original(self, resume_from_checkpoint, trial, *more, **named)
        with _session_for(self) as session:
            start = _starting_point(self, session, resume_from_checkpoint)
            with HostprepCallback(self, session).attached():
                return original(self, start, trial, *more, **named)

    module.Trainer.train = train
    _notice_script_seed(module.Trainer)
    _notice_training_past_the_hook()


def _notice_script_seed(trainer_class: Any) -> None:
    """The seed that made the model and the data, before Trainer replaces it with its own."""
    original = trainer_class.__init__

    @functools.wraps(original)
    def initialize(self: Any, *positional: Any, **named: Any) -> None:
        seed = torch.initial_seed()
        original(self, *positional, **named)
        # Without a seed, torch draws one of 64 bits.
        self.hostprep_script_seed = seed if seed < 2**32 else None

    trainer_class.__init__ = initialize


def _notice_training_past_the_hook() -> None:
    """A subclass may have a train() of its own that never calls Trainer's."""
    original = CallbackHandler.on_train_begin

    @functools.wraps(original)
    def on_train_begin(handler: Any, args: Any, state: Any, *more: Any, **named: Any) -> Any:
        is_hooked = any(isinstance(callback, HostprepCallback) for callback in handler.callbacks)
        if not (is_hooked or state.is_hyper_param_search):
            this_rank().warn_once(f"cannot hook a trainer that does not call Trainer.train(). {_UNHOOKED}")
        return original(handler, args, state, *more, **named)

    CallbackHandler.on_train_begin = on_train_begin


def _session_for(trainer: Any) -> Session:
    args, reporter = trainer.args, this_rank()
    warn_if_untested("transformers")
    try:
        check_launch(trainer.accelerator, args.use_cpu, bool(args.fsdp))
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        session = Session(Path(args.output_dir), args.device, limit, lambda: [trainer.model])
    except RefusalError as refusal:
        reporter.refuse(refusal)
    if args.save_strategy == "no" and not session.config.job.save_every:
        reporter.say(
            "WARNING: save_strategy is 'no', so a crash loses all steps since the last clean stop; "
            "set checkpoints.every"
        )
    elif args.save_only_model:
        reporter.say("save_only_model is set, but checkpoints get the optimizer's state too, for a resume")
    return session


def _starting_point(trainer: Any, session: Session, asked: Any) -> Any:
    """What to pass as resume_from_checkpoint."""
    folder, say = session.checkpoints.folder, session.reporter.say
    if not session.checkpoints.is_shared:
        save_on_each_node(trainer, session.checkpoints, session.reporter)
    named = Path(asked).resolve() if asked and asked is not True else None
    was_there = named is not None and named.exists()
    saves = trainer.args.save_strategy != "no"
    last_step = max(steps_in(folder), default=0) if named is None else step_of(named)
    if path := session.resume(
        functools.partial(describe, trainer), TrainerCheckpoints(trainer), saves, _best_step
    ):
        return str(path)
    number, steps = session.checkpoints.owner.stage, session.stage.record.steps
    earlier = folder / STAGES / str(number - 1) / f"checkpoint-{last_step}"
    if (
        asked
        and (named is None or named.parent == folder)
        and earlier.is_dir()
        and (last_step or 0) < (steps or 0)
    ):
        say(f"starting from {earlier}, as the script asks")
        return str(earlier)
    if named and (named.parent != folder or step_of(named) is None):
        say(f"starting from {asked}, as the script asks")
        return asked
    if named and not (was_there or session.reporter.report.rewound):
        raise RefusalError(f"the script resumes from {asked}, which is not there.", "no-checkpoint")
    say(f"starting from step 0; checkpoints go to {folder}")
    return None


def _best_step(checkpoint: Path) -> int | None:
    return step_of(Path(saved_state(checkpoint).get("best_model_checkpoint") or ""))
