"""What the controller can ask of a node."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

Span = tuple[str, int, int, int]  # a file's name, an offset, a length and its listed time of change


class HostRequest(TypedDict):
    action: Literal["probe", "reach", "bench"]
    arguments: dict[str, Any]  # a ProbeRequest, the peers' addresses by name, or a BenchRequest


class WriteRequest(TypedDict):
    """Only the playbook sends it."""

    action: Literal["write"]
    step: str
    plan: dict[str, Any]


class JobRequest(TypedDict):
    action: Literal["status", "checkpoints", "outputs", "pause", "stop", "remove"]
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


Request = HostRequest | WriteRequest | JobRequest | LogRequest | FilesRequest | PieceRequest | LeaveRequest
