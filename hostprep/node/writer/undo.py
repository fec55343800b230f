"""From journal entries to the changes that take them back. Rollback and the timed revert share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hostprep.errors import UnreadableError, UnsupportedError
from hostprep.node.writer.journal import Entry
from hostprep.protocol.changes import IMPAIRED, Change, Stage, State, in_safe_order


@dataclass
class Undo:
    changes: list[Change] = field(default_factory=list)
    forget: list[str] = field(default_factory=list)  # nothing to change, but no longer hostprep's
    left: list[tuple[Change, str]] = field(default_factory=list)  # with the reason


def reverse(entries: Sequence[Entry], present: Callable[[str], State], why: str) -> Undo:
    """Walk each thing back through `entries`, for as long as it is what hostprep left it as."""
    histories: dict[str, list[Entry]] = {}
    for entry in reversed(entries):
        histories.setdefault(Change(**entry["change"]).key, []).append(entry)

    undo = Undo()
    for key, newest_first in histories.items():
        steps = [Change(**entry["change"]) for entry in newest_first]
        release = not newest_first[-1]["was_owned"]
        try:
            now = present(key)
        except (UnsupportedError, UnreadableError) as error:
            undo.left.append((steps[0], error.message))
            continue
        # A step that was announced but never made leaves the thing in an earlier step's state.
        if not any(is_same(step, now, state) for step in steps for state in (step.before, step.after)):
            undo.left.append((steps[0], "it was changed since by someone else"))
        elif not is_same(steps[-1], now, steps[-1].before):
            stage: Stage = "guarded" if steps[0].stage == "guarded" else "main"
            back = replace(steps[0], before=now, after=steps[-1].before, why=why, release=release)
            undo.changes.append(replace(back, stage=stage, unchecked=False))
            continue
        if release:
            undo.forget.append(key)
    undo.changes = in_safe_order(undo.changes)
    return undo


def is_same(step: Change, one: State, other: State) -> bool:
    if step.is_switch:
        one, other = ("active" if state == IMPAIRED else state for state in (one, other))
    # A file that others have added to stays when hostprep's block leaves it.
    return bool(one == other or (step.kind == "block" and not one and not other))
