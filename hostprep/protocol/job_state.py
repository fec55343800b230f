"""What the supervisor says about a job: state.json, which outlives reboots."""

from __future__ import annotations

import json
from dataclasses import asdict, field
from typing import Any, Literal, TypedDict, get_args

from hostprep.protocol.assignment import NodesState, SpareState
from hostprep.protocol.formats import parse_record
from hostprep.protocol.keyword_dataclass import dataclass
from hostprep.protocol.progress import Progress

VERSION = 1
FILE_NAME = "state.json"

# How a supervisor leaves. "interrupted" is a stop that nobody asked of the job, such as a shutdown.
End = Literal["interrupted", "stopped", "finished", "failed"]
Phase = Literal["running", "waiting", End]
# Status shows "interrupted" as stopped.  pending: deployed, yet to start.  unknown: hidden from this user.
ShownPhase = Literal[Phase, "pending", "unknown", "removed"]
# What the other members see of an active phase. busy: between attempts.  done: its command has ended well.
MemberStage = Literal["busy", "ready", "launched", "done", End]
# Within "launched". "looping" is a script that no session drives.
# Only in "training" do the ranks heed a stop; in the last two they wait to be killed.
TrainingPhase = Literal["looping", "training", "trained", "stopped", "refused"]

ACTIVE: tuple[Phase, ...] = ("running", "waiting")  # in these the supervisor runs
ENDED: tuple[Phase, ...] = get_args(End)
# Only a start leads out of an end. StateStore.start says which starts do.
TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    **dict.fromkeys(ACTIVE, (*ACTIVE, *ENDED)),
    **dict.fromkeys(ENDED, ("running",)),
}


class StageState(TypedDict):
    record: dict[str, Any] | None
    is_sealed: bool  # it has had a checkpoint, so an empty folder is no fresh start
    has_ended: bool


class Restart(TypedDict):
    time: float
    step: int | None
    cause: str
    reason: str


@dataclass
class JobState(Progress):
    phase: Phase
    start_token: str  # names the `job start` that this state answers
    boot_id: str
    updated: float
    reason: str = ""  # why the last attempt ended, unless it finished; or what it waits for
    restarts: int = 0
    failures_in_a_row: int = 0
    last_output: list[str] = field(default_factory=list)  # of a failed attempt
    output_dir: str = ""  # the job's setting when `checkpoint` was written
    furthest: dict[str, int] = field(default_factory=dict)  # folder -> highest step sealed since the start
    cause: str = ""
    remedy: str = ""
    repairs_in_a_row: int = 0
    last_error: str = ""  # a digest of the last failure's error and step
    history: list[Restart] = field(default_factory=list)  # the latest restarts
    losses: list[tuple[int, float]] = field(default_factory=list)  # by step, thinned out
    wall_seconds: float = 0  # up to `updated`, without the time that it was stopped or had failed
    step_seconds: float = 0  # spent on steps that have not been lost
    sealed_seconds: float = 0  # the part of those that a checkpoint holds
    sealed_at: dict[str, float] = field(default_factory=dict)  # that figure, by the latest checkpoints
    repeated_seconds: float = 0  # spent on steps that have been lost
    saving_seconds: float = 0
    starting_seconds: float = 0
    waiting_seconds: float = 0
    spending: Literal["starting", "waiting", ""] = ""  # what the time since `updated` counts as
    step_deadline: int = 0  # that slow steps have raised the automatic one to
    guessed_step: int | None = None  # the last in which ranks that only looked stuck were killed
    slow_ranks: list[str] = field(default_factory=list)  # what there is to say of each on this node
    buffer_bytes: int = 0  # held on this node for saves in the background
    standby_bytes: int = 0
    is_short_of_memory: bool = False  # so it gets neither
    extra_save_failed: bool = False  # so hostprep adds no more saves unasked
    folders: list[str] = field(default_factory=list)  # where it keeps checkpoints
    is_folder_shared: bool = True  # by all nodes, in the last stage that trained
    first_nodes_step: int | None = None  # of the first node's newest own save, unless this one has it whole
    from_step: int | None = None  # until the ranks have gone back to it
    stale: list[str] = field(default_factory=list)  # later stages that are yet to begin again
    sound_step: int | None = None
    run_ids: list[str] = field(default_factory=list)  # the run's own, then those of runs that it took over
    stages: dict[str, StageState] = field(default_factory=dict)  # in the order of their first training
    is_new_run: bool = False  # it began with --from-step 0
    has_finished: bool = False  # whatever later starts came to
    resume: str = ""  # a key of RESUME_TEXTS
    saved_step: int | None = None  # of the last save of a script that hostprep does not resume
    began: float | None = None  # files that changed between these two times are the run's
    ended: float | None = None
    is_scanned: bool = False  # whether the next two hold the last attempt's files
    saved: list[str] = field(default_factory=list)  # besides logs and checkpoints
    unprotected: list[str] = field(default_factory=list)  # those that a relaunch would overwrite
    lost: list[str] = field(default_factory=list)  # weights of the script's own, gone with a volume's content
    results_id: str = ""  # names the run in the copy of its results, if it has no `run_ids`
    is_queued: bool = False  # its turn has yet to come; a stop leaves this as it is
    assignments: list[str] = field(default_factory=list)  # the --set of its last start
    spares: list[SpareState] = field(default_factory=list)  # as this host sees them
    stopped_nodes: list[str] = field(default_factory=list)  # whose ranks no spare takes
    of_nodes: NodesState | None = None  # on a spare
    told_replacement: float = 0  # the time of the last that gave this host a rank

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str | bytes, source: str) -> JobState:
        return parse_record(cls, text, source, VERSION)


# By a job's `resume`.
RESUME_TEXTS = {
    "hostprep": "level 1: hostprep saves on a stop, and resumes it from its newest checkpoint",
    "option": "level 2: hostprep seals the script's own saves and hands it the newest; a stop does not save",
    "self": "level 3: the command resumes by itself (`resume: self`); a stop does not save",
    "no": "level 3: hostprep cannot resume it, and will not relaunch it once it has saved more than logs",
    "unknown": "not known yet: level 1 once it trains with a Trainer, Lightning or a Loop, or else level 3",
}
LEVELS = {"hostprep": 1, "option": 2, "self": 3, "no": 3}
