"""The changes to a recipe that are refused before the weights load. The runtime judges all others."""

from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.protocol.recipe_record import FIXED, RecipeRecord
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.identity import NEW_RUN, refusal_for
from hostprep.runtime.recipe.history import History
from hostprep.runtime.run_record import Difference, listed


def require_resumable(wanted: RecipeRecord, history: History, folder: Path, config: RuntimeConfig) -> None:
    # For checkpoints without a record, the file is all that tells their model.
    beside = RecipeRecord.read(folder) if history.has_unrecorded else None
    old = beside.settings() if beside else next(iter(history.sealed), {})
    differences = [
        Difference(name, old[name], value)
        for name, value in wanted.settings().items()
        if old.get(name, value) != value
    ]
    checkpoint = f"the last checkpoint of {folder}"
    if fixed := [each.name for each in differences if each.name in FIXED]:
        raise RefusalError(
            f"{checkpoint} was trained with other settings ({listed(differences)}). Not even "
            f"--accept-changes can load it with another {fixed[0]}. Change that back, or restart the job "
            f"with {NEW_RUN}.",
            "settings-changed",
        )
    if beside and differences and not config.accepts_changes:
        raise refusal_for(checkpoint, differences)
