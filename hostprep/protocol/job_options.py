"""The keys of a job file that reach the supervisor and the runtime as the user wrote them.

A line here is all that such a key needs. The job file's schema, the reference, job.json and the runtime's
`config.job` get it from this class, and a job.json from before the key opens with its default.
"""

from __future__ import annotations

import copy
from dataclasses import field
from typing import Any, Literal

from hostprep.protocol.keyword_dataclass import dataclass

# retry: it may well work next time.  repair: the node needs fixing.  stop: the job needs changing.
Action = Literal["retry", "repair", "stop"]


def key(default: object, form: str, meaning: str) -> Any:
    """`form` names how it may be written, from `FORMS` in jobs/file/forms.py."""
    return field(default_factory=lambda: copy.copy(default), metadata={"form": form, "meaning": meaning})


@dataclass(kw_only=True)
class JobOptions:
    image: str | None = key(None, "image", "A Docker image to run in, in place of an environment.")
    volumes: list[str] = key(
        [], "paths", "More of the node's folders for the container, each at the same path."
    )
    secrets: list[str] = key(
        [],
        "variables",
        "Variables whose values come from your own environment and stay out of plans and logs.",
    )
    runtime: bool = key(
        True,
        "switch",
        "Whether the job's libraries are hooked for sealed checkpoints, a clean stop and resume.",
    )
    pin: bool = key(
        True, "switch", "Whether the runtime pins each rank to the cores and memory of its GPU's NUMA node."
    )
    standby: bool = key(
        True,
        "switch",
        "Whether a process for each rank waits with its imports done, to make a restart quick.",
    )
    outputs: list[str] = key(
        [],
        "patterns",
        "More files, folders or patterns that `job fetch` brings and `checkpoints.copy_to` gets.",
    )
    retries: int = key(
        3, "count", "Restarts in a row without a new checkpoint before the job counts as failed."
    )
    repairs: int = key(8, "count", "The same, for causes whose action is `repair`.")
    actions: dict[str, Action] = key(
        {}, "actions", "`retry`, `repair` or `stop` for a cause, in place of its usual action."
    )
    ignore_checks: list[str] = key([], "checks", "Checks that do not hold this job's launch back, or `all`.")
    diverged_after: int | None = key(
        20, "count or off", "Steps in a row without a finite loss after which the job fails."
    )
    webhook: str | None = key(
        None, "secret", "A variable in your environment with the address of a Slack-compatible webhook."
    )
    stop_timeout: int = key(600, "seconds", "How long a stop waits for the job to save.")


@dataclass(kw_only=True)
class CheckpointOptions:
    """Under `checkpoints:`."""

    keep: int | None = key(
        None, "count above 0", "How many to keep. Default: the script's `save_total_limit`."
    )
    background: bool = key(
        True,
        "switch",
        "Whether a save copies the tensors to host memory, and writes them while training goes on.",
    )
    copy_to: str | None = key(
        None,
        "copy target",
        "Gets the checkpoints and results: a folder on another disk that all nodes see, `s3://BUCKET/PATH`, "
        "`gs://BUCKET/PATH` or an rclone `remote:path`.",
    )
