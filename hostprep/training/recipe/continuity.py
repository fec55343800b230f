"""The changes to a recipe that are refused before the weights load. The runtime judges all others."""

from pathlib import Path

from ..channel import Briefing
from ..identity import NEW_RUN, refusal_for
from ..manifest import RefusalError
from ..run_record import Difference, listed
from .history import History
from .record import FIXED, Record


def require_resumable(wanted: Record, history: History, folder: Path, briefing: Briefing) -> None:
    # For checkpoints without a record, the file is all that tells their model.
    beside = Record.read(folder) if history.has_unrecorded else None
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
    if beside and differences and not briefing.accepts_changes:
        raise refusal_for(checkpoint, differences)
