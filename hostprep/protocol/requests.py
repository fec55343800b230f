"""What the controller can ask of a node."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

Span = tuple[str, int, int, int]  # a file's name, an offset, a length and its listed time of change

# Login scripts may print too, so a reply is a line that starts with this.
REPLY_MARK = "hostprep-reply "
# A request that is followed gets a reply at least this often.
REFRESH_SECONDS = 2

# These go through Ansible.
CHANGES = ("write", "pause", "stop", "hold", "release", "remove", "leave")
# A login without sudo may ask these, and sees what its own rights allow.
WITHOUT_ROOT = (
    *("status", "logs", "checkpoints", "outputs", "files", "piece", "top", "tensorboard"),
    *("removed", "survey", "unmark", "receive"),
)
# These can be asked again and again, and so are followed across a lost connection.
WATCHED = ("status", "logs", "top")


class HostRequest(TypedDict):
    action: Literal["probe", "reach", "bench", "top"]
    arguments: dict[str, Any]  # a ProbeRequest, the peers' addresses by name, a BenchRequest, or nothing


class WriteRequest(TypedDict):
    """Only the playbook sends it."""

    action: Literal["write"]
    step: str
    plan: dict[str, Any]


class JobRequest(TypedDict):
    action: Literal[
        "status",
        "removed",
        "checkpoints",
        "outputs",
        "tensorboard",
        "pause",
        "stop",
        "hold",
        "release",
        "remove",
    ]
    job: str | None  # None for the status of all


class LogRequest(TypedDict):
    action: Literal["logs"]
    job: str
    lines: int
    cursor: str | None  # where the last reply ended


class FilesRequest(TypedDict):
    action: Literal["files"]
    job: str
    folder: str
    only: list[str]  # names in it, or none for all


class PieceRequest(TypedDict):
    """Lays spans of a job's files out in one file, for a transport to get. No spans clear that away."""

    action: Literal["piece"]
    job: str
    folder: str
    token: str
    spans: list[Span]


class LeaveRequest(TypedDict):
    action: Literal["leave"]
    job: str
    hosts: list[str]  # where it now runs
    deployed_by: str


class ExecRequest(TypedDict):
    action: Literal["exec"]
    argv: list[str]
    as_login: bool  # or as root


class PushRequest(TypedDict):
    action: Literal["survey", "unmark", "receive"]
    user: str
    folder: str
    arguments: dict[str, Any]  # of the function of that name in node/push.py


Request = (
    HostRequest
    | WriteRequest
    | JobRequest
    | LogRequest
    | FilesRequest
    | PieceRequest
    | LeaveRequest
    | ExecRequest
    | PushRequest
)


def sequel(request: Request, reply: Any) -> Request | None:
    """What to ask for whatever comes after this reply. None if nothing will."""
    if request["action"] == "logs":
        return {**request, "cursor": reply[request["job"]]["cursor"]} if reply else None
    return request if request["action"] in WATCHED else None
