"""The record beside the copy of a run's results: whose they are, and the checksum of each file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import TypedDict

from hostprep.protocol.formats import parse_record

VERSION = 1
FILE_NAME = "hostprep-results.json"


class CopiedFile(TypedDict):
    size: int
    sha256: str
    changed: int  # the original's time, in nanoseconds


@dataclass
class ResultsRecord:
    job: str
    run_id: str
    has_checkpoints: bool = False  # through which another machine can take the run over
    is_final: bool = False  # the run has finished, and all of its results are there
    step: int | None = None
    files: dict[str, CopiedFile] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # they hold one of the job's secrets

    def dumps(self) -> bytes:
        return (json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n").encode()

    @classmethod
    def loads(cls, text: bytes, source: str) -> ResultsRecord:
        return parse_record(cls, text, source, VERSION)
