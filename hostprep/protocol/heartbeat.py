"""What the ranks tell the supervisor on their node."""

from __future__ import annotations

import os
import time
from dataclasses import field
from typing import Any, Literal

from hostprep.protocol.job_state import TrainingPhase as TrainingPhase
from hostprep.protocol.keyword_dataclass import dataclass
from hostprep.protocol.progress import Progress

# Names the deadline that holds. Evaluation, which may be as slow as loading, counts as "start".
Activity = Literal["start", "step", "save"]
# Where a process that has loaded Trainer is, seen from train().
RankState = Literal["outside", "inside", "raised"]
# Where a rank is whose step is late. "moving": its Python gets on.  "script": in code that is not recognised.
Place = Literal[
    "collective", "backward", "step", "data", "new epoch", "callback", "compiling", "script", "moving"
]


@dataclass
class StageLog:
    """One train() call of this launch. Unlike the heartbeat, it outlasts the process that made the call."""

    key: str
    folder: str
    number: int
    run_ids: list[str]
    record: dict[str, Any]
    saves: bool  # without being asked to stop
    is_sealed: bool = False
    is_shared: bool = True  # whether all nodes see that folder
    has_trained: bool = False
    has_ended: bool = False
    trained_weights: list[str] = field(default_factory=list)  # digests, once it has ended
    name: str = field(default_factory=lambda: f"{time.time_ns()}-{os.getpid()}")


@dataclass
class SaveInProgress:
    """One that a script makes by itself, from its first write until training goes on."""

    serial: int
    step: int
    matches: list[str]  # of `resume.checkpoints`, that it has written to
    world_size: int
    is_writing: bool
    is_owed: bool  # a snapshot


@dataclass
class RankError:
    """The exception that has ended a rank, or its train()."""

    rank: int
    time: float
    step: int | None
    traceback: str


@dataclass
class RankReport:
    """From every rank, once a second from its first step on."""

    rank: int
    world_size: int
    local_rank: int
    pulse: int = 0
    place: Place | None = None
    collectives: dict[str, int] = field(default_factory=dict)  # the number of its last, by process group
    work_shares: list[float] = field(default_factory=list)  # of the last windows, spent waiting for no peer
    buffer_bytes: int = 0  # held for saves in the background


@dataclass
class Heartbeat(Progress):
    """From the node's first rank."""

    stage: TrainingPhase
    refusal: str = ""  # why training must not go on, and what will help
    cause: str = ""  # of the refusal
    activity: Activity | None = None
    beats: int = 0  # rises for as long as the activity gets on
    loss_step: int | None = None
    stage_key: str | None = None
    waiting: str = ""  # what holds the ranks up
    rewound: list[str] = field(default_factory=list)  # stages
    sound_step: int | None = None  # of the newest checkpoint after which the loss was finite
    is_in_extra_save: bool = False  # one that hostprep has added unasked
    saved_step: int | None = None  # of a script's own last save
    step_seconds: float = 0  # spent in steps since the launch
    sealed_seconds: float = 0  # the part of those that a checkpoint holds
    saving_seconds: float = 0  # for which saves have held the steps up, since the launch
