"""The record of what shapes a stage of a run, and how two records differ."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from hostprep.errors import RefusalError
from hostprep.runtime.run.data_summary import DataSummary, likeness

MODEL = "model"
TRAINED = "trained parameters"
OPTIMIZER = "optimizer"
OF_OPTIMIZER = "optimizer's "
OPTIMIZER_CLASS = "optimizer class"
GROUPS = "parameter groups"
# With one of these changed, the saved optimizer's state no longer fits.
SHAPE_OF_OPTIMIZER = (OPTIMIZER, OPTIMIZER_CLASS, GROUPS, TRAINED)
GLOBAL_BATCH = "global batch"
SCRIPT_SEED = "seed that the script set"
SCHEDULE_VALUES = "scheduler values"
SCHEDULE_LENGTH = "scheduler steps"
DATA = "data"
LENGTH = "length"
LOADED_WEIGHTS = "pretrained weights"
INHERITED_WEIGHTS = "weights from an earlier stage"

NEW_RUN = "--from-step 0 to begin a new run, which sets the old one aside"
# A script may draw a pretrained model's head anew.
_HEAD_TENSORS = 2


@dataclass(frozen=True)
class Difference:
    name: str
    old: str
    new: str


def listed(differences: list[Difference]) -> str:
    """A setting may show twice: as an argument, and in the optimizer."""
    of_optimizer = {each for each in differences if each.name.startswith(OF_OPTIMIZER)}
    arguments = {(each.old, each.new) for each in set(differences) - of_optimizer}
    shown = [each for each in differences if not (each in of_optimizer and (each.old, each.new) in arguments)]
    return "; ".join(f"{each.name}: {each.old} -> {each.new}" for each in shown)


def require_accepted(
    checkpoint: str, differences: list[Difference], fixed: Collection[str], is_accepting: bool
) -> None:
    """With another value of a `fixed` setting, the checkpoint cannot be loaded at all."""
    if unfit := [each.name for each in differences if each.name in fixed]:
        advice = (
            f"Not even --accept-changes can load it with another {unfit[0]}. "
            "Change that back, or restart the job"
        )
    elif differences and not is_accepting:
        advice = "Change them back, or restart the job with --accept-changes to go on under the new ones, or"
    else:
        return
    what = f"{checkpoint} was trained with other settings ({listed(differences)})"
    raise RefusalError(f"{what}. {advice} with {NEW_RUN}.", "settings-changed")


def is_same_tensor(one: str, other: str | None) -> bool:
    """A digest is "h" for fp16 or else "b", a hash of values in bf16, a slash, and a hash of their signs.

    By way of fp16 some values round differently, so then only the signs can be compared.
    """
    if other is None or one[0] == other[0]:
        return one == other
    return one.partition("/")[2] == other.partition("/")[2]


def _digest_of_arguments() -> str:
    return hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:10]


@dataclass
class RunRecord:
    settings: dict[str, str] = field(default_factory=dict)  # only those in both records are compared
    length: str = ""  # as the script states it
    steps: int | None = None  # what that comes to
    data: DataSummary | None = None
    source: str = ""  # of the model; only shown, since a model may move
    loaded: dict[str, str] = field(default_factory=dict)  # digests of starting weights, by name
    inherited: dict[str, str] = field(default_factory=dict)
    # Never a difference, but a clue to the stage.
    arguments: str = field(default_factory=_digest_of_arguments)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> RunRecord:
        known = {name: value for name, value in stored.items() if name in cls.__dataclass_fields__}
        known["data"] = DataSummary.of(stored["data"]) if stored.get("data") else None
        return cls(**known)

    def stored(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class StageSetup:
    """A stage as the script has set it up this time."""

    record: RunRecord
    digests: dict[str, str] = field(default_factory=dict)  # of all its weights
    frozen: Collection[str] = ()

    def differences(
        self,
        old: RunRecord,
        saved: Collection[dict[str, str]] = (),
        is_relaunch: bool = False,
        has_finished: bool = False,
    ) -> list[Difference]:
        """`saved` has the digests in the stage's checkpoints, one of which the script may have loaded."""
        new = self.record
        passed_over = {SCHEDULE_LENGTH, SCRIPT_SEED} if is_relaunch else {SCHEDULE_LENGTH}
        if new.settings.get(SCHEDULE_LENGTH) != old.settings.get(SCHEDULE_LENGTH):
            passed_over.add(SCHEDULE_VALUES)  # they follow from the length
        found = [
            Difference(name, value, new.settings[name])
            for name, value in old.settings.items()
            if name not in passed_over and new.settings.get(name, value) != value
        ]
        if old.length != new.length and old.steps and new.steps and new.steps < old.steps:
            found.append(Difference(LENGTH, old.length, new.length))
        alike = likeness(old.data, new.data, is_relaunch)
        is_new_experiment = not is_relaunch and (has_finished or old.arguments != new.arguments)
        if alike == "other" or (alike == "likely" and is_new_experiment):
            found.append(Difference(DATA, str(old.data), str(new.data)))
        return [*found, *self._other_weights(old, saved, is_relaunch)]

    def clues_against(self, old: RunRecord) -> int:
        """Signs of another stage, where no setting differs."""
        has_other_rows = likeness(old.data, self.record.data, False) not in ("same", "shuffled")
        return has_other_rows + (old.arguments != self.record.arguments)

    def _other_weights(
        self, old: RunRecord, saved: Collection[dict[str, str]], is_relaunch: bool
    ) -> Iterator[Difference]:
        def changed(recorded: dict[str, str]) -> list[str]:
            return [
                name
                for name, digest in recorded.items()
                if name in self.digests
                and not any(
                    is_same_tensor(self.digests[name], known)
                    for known in (digest, *(each.get(name) for each in saved))
                )
            ]

        if names := changed(old.inherited):
            yield Difference(INHERITED_WEIGHTS, old.inherited[names[0]][1:9], self.digests[names[0]][1:9])
            return
        # The checkpoint replaces those that are trained, so they only show what the user means.
        loaded = {name: each for name, each in old.loaded.items() if name in self.frozen or not is_relaunch}
        if len(names := changed(loaded)) > min(_HEAD_TENSORS, len(loaded) // 2):
            before, now = loaded[names[0]][1:9], self.digests[names[0]][1:9]
            yield Difference(
                LOADED_WEIGHTS, f"{old.source} ({before})".lstrip(), f"{self.record.source} ({now})".lstrip()
            )
