"""What the script's own code does at a save, as far as the names in that code tell.

An extra save must not change the run, so it leaves `on_save` out. But a callback that keeps its state in the
checkpoint has to write that, or a resume would lack it.
"""

from __future__ import annotations

import re
from typing import Any

from hostprep.runtime.adapters.torch.weight_copies import unsaved_copy
from hostprep.runtime.script_reading import names_in, own_methods

_OF_A_STEP = frozenset(
    ("on_step_begin", "on_step_end", "on_substep_end", "on_optimizer_step", "on_pre_optimizer_step")
)
_STORES = re.compile(r"_*(state_dict|save(?!_steps|_strategy|_total_limit|d)|dump$|tofile)")
_LOADS = re.compile(r"_*(load(?!_best_model)|from_pretrained|fromfile|read(?!y)|restore|safe_open)")
_DELETES = frozenset(("rmtree", "unlink", "remove"))
_LISTS = frozenset(
    ("glob", "iglob", "listdir", "scandir", "iterdir", "sort_checkpoints", "_sorted_checkpoints")
)


def keeps_state(callback: Any) -> bool:
    methods = own_methods(callback)
    others = (method for name, method in methods.items() if name != "on_save")
    stores_what_steps_change = _OF_A_STEP & methods.keys() and any(
        map(_STORES.match, names_in(methods.values()))
    )
    return "on_save" in methods and (
        bool(stores_what_steps_change) or any(map(_LOADS.match, names_in(others)))
    )


def objection(trainer: Any, has_checkpoint: bool) -> str:
    """To extra saves. Without a checkpoint, a restart makes the callbacks' state anew from step 0."""
    callbacks = trainer.callback_handler.callbacks
    for owner in (trainer, *callbacks):
        names = names_in(own_methods(owner).values())
        if "rotate_checkpoints" in names or (names & _DELETES and names & _LISTS):
            return f"{type(owner).__name__} deletes checkpoints by itself, and would count them"
    unsaved = (each for each in callbacks if not (keeps_state(each) or "state" in own_methods(each)))
    return "" if has_checkpoint else unsaved_copy(unsaved, trainer.model)
