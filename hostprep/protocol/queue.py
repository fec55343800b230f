"""A job's place in a node's queue. Its unit file has it, since the jobs of every user must read it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict
from urllib.parse import quote, unquote

from hostprep.protocol.assignment import SPARE
from hostprep.protocol.job_spec import JobSpec

QUEUED = "queued"  # the cause of a job that waits for its turn
CPUS = "the CPUs"


class QueueEntry(TypedDict):
    position: int  # 0 for a job that was started without --queue, which waits for no other
    needs: list[str]  # that no two jobs can have at once


def shown_state(job: Mapping[str, Any]) -> str:
    """For people and alerts, which take a job that waits to be in trouble."""
    return str(job["cause" if job["state"] == "waiting" and job.get("cause") in (QUEUED, SPARE) else "state"])


def needs_of(spec: JobSpec, gpus: Iterable[str]) -> list[str]:
    """`gpus` are the job's, by their indices where those are known."""
    ports = (
        [spec.env.get("MASTER_PORT"), spec.peer_port, spec.spares_port]
        if spec.rank == 0 or spec.spares
        else []
    )
    return [*([f"GPU {gpu}" for gpu in gpus] or [CPUS]), *(f"port {port}" for port in ports if port)]


def unit_lines(entry: QueueEntry) -> str:
    needs = ",".join(quote(need, safe=" ") for need in entry["needs"])
    return f"X-QueuePosition={entry['position']}\nX-Needs={needs}"


def entry_in(unit: str) -> QueueEntry | None:
    found = re.search(r"^X-QueuePosition=(\d+)\nX-Needs=(.*)$", unit, re.MULTILINE)
    if found is None:
        return None
    return QueueEntry(position=int(found[1]), needs=list(map(unquote, found[2].split(","))))
