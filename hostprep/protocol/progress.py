"""How far a job has come, on its way from a rank to `job status`.

A line here is all that a new figure needs. Once the runtime sets it in its heartbeat, the supervisor keeps
the latest value that is not None in state.json, and `job status --json` shows it.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from hostprep.protocol.keyword_dataclass import dataclass


@dataclass(kw_only=True)
class Progress:
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    checkpoint: str | None = None  # the newest sealed one
    copied_step: int | None = None
    copy_problem: str = ""
    copy_warning: str | None = None  # why the copy may be no backup; None until it has been judged
    results_copied: bool | None = None  # False while the job's end waits for that
    seconds_per_step: float | None = None

    def progress(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PROGRESS_FIELDS}


PROGRESS_FIELDS = tuple(field.name for field in fields(Progress))
