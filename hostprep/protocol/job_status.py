"""What a node tells the controller about a job that it has, or once had."""

from __future__ import annotations

from typing import TypedDict

from hostprep.protocol.assignment import NodesState, SpareState
from hostprep.protocol.job_spec import Replacement
from hostprep.protocol.job_state import Restart, ShownPhase
from hostprep.protocol.time_spent import TimeSpent


class Place(TypedDict):
    """What a job's first start took from the configuration, and every later one keeps."""

    workdir: str
    runs_dir: str  # holds its output folder, unless the job file names one
    user: str


class JobStatus(TypedDict):
    """It holds every field of `Progress`; those that the controller's code reads are named here too."""

    state: ShownPhase
    start_token: str | None
    deployed_by: str  # the id of that run; ids sort by time
    is_paused: bool  # stopped by an apply, which owes it a resume
    hosts: list[str]
    rank: int | None
    is_spare: bool
    spare_hosts: list[str]
    spares: list[SpareState]  # as this host sees them, while it is at work
    of_nodes: NodesState | None  # on a spare
    replacements: list[Replacement]
    assignment: int  # the number of the one that `hosts` are from
    addresses: dict[str, str]
    place: Place | None
    has_peer_key: bool
    output_dir: str | None
    is_output_shared: bool  # over NFS
    is_folder_shared: bool  # as far as its ranks have found
    gpus: list[str]
    needs: list[str]  # its GPUs or the CPUs, and its ports
    queue_position: int
    is_queued: bool  # its turn has yet to come
    is_held: bool  # it keeps its turn while it is stopped
    assignments: list[str]  # of --set
    cause: str | None
    reason: str
    remedy: str
    ended: float | None
    restarts: int
    history: list[Restart]
    step: int | None
    max_steps: int | None
    loss: float | None
    losses: list[tuple[int, float]]
    seconds_per_step: float | None
    seconds_left: float | None
    training_share: float | None  # of the time since its start, in steps that were not lost
    time_spent: TimeSpent | None
    slow_ranks: list[str]
    buffer_bytes: int
    standby_bytes: int
    checkpoint: str | None
    first_nodes_step: int | None  # of a script's own checkpoint that this node lacks
    folders: list[str]  # of its checkpoints
    copied_step: int | None
    copy_problem: str | None
    copy_warning: str | None
    results_copied: bool | None
    last_output: list[str]
    run_ids: list[str]
    stages: list[str]
    resume: str  # a key of RESUME_TEXTS
    level: int | None
    has_outputs: bool  # that the job file names
    saved: list[str]  # files besides logs and checkpoints


class LastDeployment(TypedDict):
    place: Place | None
    hosts: list[str]  # where the job was last deployed, as far as this node has been told
    rank: int | None  # None if that was elsewhere
    deployed_by: str
    spare_hosts: list[str]
    replacements: list[Replacement]
    assignment: int


class RemovedJob(LastDeployment):
    has_finished: bool
