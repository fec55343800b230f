"""Notes when a data loader begins an epoch, whose first batch may take far longer than the others."""

from typing import Any

from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.rank_watch import rank_watch


def observe_epochs(module: Any) -> None:
    # Persistent workers keep their iterator, and reset it.
    for name in ("__init__", "_reset"):
        patch(module._BaseDataLoaderIter, name)(_begin_epoch)


def _begin_epoch(original: Any, *positional: Any, **named: Any) -> Any:
    rank_watch().note_new_epoch()
    return original(*positional, **named)
