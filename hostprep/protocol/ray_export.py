"""hostprep-export.json: the job as `job export` describes it to a cluster that it has not seen."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hostprep.protocol.formats import parse_record
from hostprep.protocol.job_spec import JobSpec

VERSION = 1
FILE_NAME = "hostprep-export.json"
CODE_ARCHIVE = "code.tar.gz"
# Beyond the job's own stop_timeout, for the workers to hear of a stop and to answer.
STOP_MARGIN_SECONDS = 60

# Names the start where a scheduler may run the driver again, so that --from-step goes back only once.
START_VARIABLE = "HOSTPREP_START"

# They hold the place of paths that only the cluster knows.
HOME = "/@home-of-the-ray-user"
PYTHON = "/@python-of-the-ray-worker"


@dataclass(frozen=True)
class RayExport:
    nodes: int
    processes: int | None  # on each; None is one for each GPU that the cluster's nodes have
    on_gpus: bool | None  # None: if the cluster has any
    gpus_each: int  # of a worker that has any
    interpreters: list[str]  # where the job's own may be; without any, it runs in the worker's
    specs: dict[str, dict[str, Any]]  # of the first rank, by "cpu" and "gpu"

    def dumps(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def read(cls, folder: Path) -> RayExport:
        return parse_record(cls, (folder / FILE_NAME).read_bytes(), str(folder / FILE_NAME), VERSION)

    def spec(self, on_gpus: bool, home: str) -> JobSpec:
        text = json.dumps(self.specs["gpu" if on_gpus else "cpu"])
        python = next(filter(os.path.isfile, self.interpreters), (*self.interpreters, sys.executable)[0])
        for mark, path in ((HOME, home), (PYTHON, python)):
            text = text.replace(mark, json.dumps(path)[1:-1])
        return JobSpec(**json.loads(text))
