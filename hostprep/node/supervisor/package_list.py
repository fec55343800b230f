"""The list of what pip installed, in the output folder. Many scripts refuse to begin unless that is empty."""

import contextlib
from pathlib import Path

from hostprep.atomic import replace_file
from hostprep.protocol import paths
from hostprep.protocol.job_spec import JobSpec


class PackageList:
    def __init__(self, spec: JobSpec) -> None:
        self._source = Path(spec.python).parent.parent / paths.ENVIRONMENT_LOCK
        self._target = Path(spec.output_dir, paths.ENVIRONMENT_LOCK)
        self._is_written = False

    def hold_back(self) -> None:
        if self._source.is_file():
            self._is_written = False
            with contextlib.suppress(OSError):
                self._target.unlink()

    def write(self) -> None:
        if not self._is_written:
            self._is_written = True
            with contextlib.suppress(OSError):  # there is none, or the disk is full
                replace_file(self._target, self._source.read_bytes())
