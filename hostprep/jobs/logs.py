"""The part of a log that says why its run died."""

import re
from pathlib import Path

from hostprep.config.textfile import encoding_of, suggest_file
from hostprep.errors import InputError
from hostprep.node.jobs.causes import LINES_READ

_BYTES_READ = 8 * 2**20
_LONGEST_LINE = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ATTEMPT_ENDS = re.compile(r"hostprep: (attempt failed|\S+ failed:)")


def last_failure(path: Path) -> list[str]:
    """Its last lines; in a log of hostprep's, those of the last attempt that failed."""
    lines = [line[-_LONGEST_LINE:] for line in _COLOUR.sub("", _ending(path)).splitlines() if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty", "`hostprep job logs NAME` prints a job's log.")
    ends = [index + 1 for index, line in enumerate(lines) if _ATTEMPT_ENDS.search(line)]
    start, end = ([0, *ends][-2:]) if ends else (0, len(lines))
    return lines[start:end][-LINES_READ:]


def _ending(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(_BYTES_READ)
            encoding = encoding_of(data)
            # Block by block, since it may be a pipe.
            while block := stream.read(_BYTES_READ):
                data = (data + block)[-_BYTES_READ:]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", suggest_file(path)) from None
    return data.decode(encoding, errors="replace")
