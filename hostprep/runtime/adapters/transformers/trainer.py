"""The hook around transformers.Trainer.train(): checks the launch and decides where to resume."""

import contextlib
from pathlib import Path
from typing import Any

from transformers.trainer_callback import CallbackHandler

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import STAGES, step_of, steps_in
from hostprep.runtime.adapters.compatibility import Methods, mismatch, warn_if_untested
from hostprep.runtime.adapters.patching import overridden, patch
from hostprep.runtime.adapters.torch.new_streams import NewStreams
from hostprep.runtime.adapters.torch.random_state import seed_setting
from hostprep.runtime.adapters.transformers.callback import HostprepCallback
from hostprep.runtime.adapters.transformers.epoch_position import METHODS, EpochPosition
from hostprep.runtime.adapters.transformers.loading import SmallerBatchError, loading
from hostprep.runtime.adapters.transformers.single_loop_position import SingleLoopPosition
from hostprep.runtime.adapters.transformers.trainer_framework import TrainerFramework
from hostprep.runtime.reporter import this_rank
from hostprep.runtime.session import Session
from hostprep.runtime.versions import tested_requirement

_HOOKED: Methods = {
    "train": ("resume_from_checkpoint", "trial"),
    "_save_checkpoint": ("model", "trial"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "evaluate": None,
    "training_step": None,
}
_UNHOOKED = "Its checkpoints are not sealed, it does not resume by itself, and a stop does not save."


def hook_trainer(module: Any) -> None:
    if this_rank().channel.runtime_config().job.resume_checkpoints:
        return  # the job file has the script resume through an option of its own
    if problem := mismatch(module.Trainer, _HOOKED):
        this_rank().warn_once(
            f"cannot hook this Trainer: {problem}. {_UNHOOKED} "
            f"Install '{tested_requirement('transformers')}'."
        )
        return
    this_rank().sign_in("outside")
    patch(module.Trainer, "train")(_train)
    patch(module.Trainer, "_save_checkpoint")(_save_checkpoint)
    patch(module.Trainer, "__init__")(_note_script_seed)
    patch(CallbackHandler, "on_train_begin")(_warn_if_unhooked)


def _train(
    original: Any, self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **named: Any
) -> Any:
    if trial is not None:
        this_rank().warn_once(
            "the trials of a hyperparameter search are not sealed, resumed or saved on stop"
        )
        return original(self, resume_from_checkpoint, trial, *more, **named)
    batch_size = None
    while True:
        try:
            with _session_for(self) as session:
                start = _starting_point(session, resume_from_checkpoint)
                by_epoch = all(hasattr(self, name) for name in METHODS)
                with _with_new_streams(self, session):
                    position = (EpochPosition if by_epoch else SingleLoopPosition)(self, session, start)
                    with (
                        loading(self, session, position, start, batch_size),
                        HostprepCallback(self, session, position).attached(),
                    ):
                        return original(self, start, trial, *more, **named)
        except SmallerBatchError as smaller:
            batch_size = smaller.size
            this_rank().say(f"out of memory; going on from the last checkpoint with batches of {batch_size}")


def _save_checkpoint(original: Any, trainer: Any, *positional: Any, **named: Any) -> Any:
    """Trainer's own part of a save, without what a subclass does around it."""
    with getattr(trainer, "hostprep_writing", contextlib.nullcontext)():
        return original(trainer, *positional, **named)


def _with_new_streams(trainer: Any, session: Session) -> "contextlib.AbstractContextManager[None]":
    if not session.lacks_random_state:
        return contextlib.nullcontext()
    streams = NewStreams(session, trainer.args.device)
    return overridden(trainer, _load_rng_state=lambda _: streams.seed())


def _note_script_seed(original: Any, self: Any, *positional: Any, **named: Any) -> None:
    """The seed that made the model and the data, before Trainer replaces it with its own."""
    settings = seed_setting()
    original(self, *positional, **named)
    self.hostprep_settings = settings


def _warn_if_unhooked(original: Any, handler: Any, args: Any, state: Any, *more: Any, **named: Any) -> Any:
    """A subclass may have a train() of its own that never calls Trainer's."""
    is_hooked = any(isinstance(callback, HostprepCallback) for callback in handler.callbacks)
    if not (is_hooked or state.is_hyper_param_search):
        this_rank().warn_once(f"cannot hook a trainer that does not call Trainer.train(). {_UNHOOKED}")
    return original(handler, args, state, *more, **named)


def _session_for(trainer: Any) -> Session:
    args, reporter = trainer.args, this_rank()
    warn_if_untested("transformers")
    session = TrainerFramework(trainer).new_session(wants_cpu=args.use_cpu, wants_fsdp=bool(args.fsdp))
    if args.save_strategy == "no" and not (session.config.job.save_every or session.saves.adds_some):
        reporter.say(
            "WARNING: save_strategy is 'no', so a crash loses all steps since the last clean stop; "
            "set checkpoints.every"
        )
    elif args.save_only_model:
        reporter.say("save_only_model is set, but checkpoints get the optimizer's state too, for a resume")
    return session


def _starting_point(session: Session, asked: Any) -> Any:
    """What to pass as resume_from_checkpoint."""
    folder, say = session.checkpoints.folder, session.reporter.say
    named = Path(asked).resolve() if asked and asked is not True else None
    was_there = named is not None and named.exists()
    last_step = max(steps_in(folder), default=0) if named is None else step_of(named)
    if path := session.resume():
        return str(path)
    number, steps = session.checkpoints.owner.stage, session.stage.record.steps
    earlier = folder / STAGES / str(number - 1) / f"checkpoint-{last_step}"
    asks_for_this_folder = asked and (named is None or named.parent == folder)
    if asks_for_this_folder and earlier.is_dir() and (last_step or 0) < (steps or 0):
        say(f"starting from {earlier}, as the script asks")
        return str(earlier)
    if named and (named.parent != folder or step_of(named) is None):
        say(f"starting from {asked}, as the script asks")
        return asked
    if named and not (was_there or session.reporter.heartbeat.rewound):
        raise RefusalError(f"the script resumes from {asked}, which is not there.", "no-checkpoint")
    say(f"starting from step 0; checkpoints go to {folder}")
    return None
