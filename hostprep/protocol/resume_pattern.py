"""The paths that `resume.checkpoints` and `outputs` name, and where a script's own checkpoints are sealed."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from hostprep.protocol.checkpoint_folder import SET_ASIDE
from hostprep.protocol.job_spec import JobSpec

# Close to the script's checkpoints, since a hard link cannot leave its file system.
STORE = ".hostprep-checkpoints"
OUTPUT_VARIABLE = "$HOSTPREP_OUTPUT_DIR"

_OUTPUT_DIR = re.compile(r"\$(HOSTPREP_OUTPUT_DIR|\{HOSTPREP_OUTPUT_DIR\})(/+|$)")
_WILDCARD = re.compile(r"[*?[]")


class PathPattern:
    """A path of the job file, in which any part may hold wildcards. Links are resolved."""

    def __init__(self, text: str, workdir: str, output_dir: str) -> None:
        named = _OUTPUT_DIR.match(text)
        top, parts = Path(output_dir if named else workdir), Path(text[named.end() if named else 0 :]).parts
        first = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        self._as_written = top.joinpath(*parts[:first])
        literal = Path(os.path.realpath(self._as_written))
        self.has_wildcard = first < len(parts)
        self.base = literal if self.has_wildcard else literal.parent
        self._parts = parts[first:] or (literal.name,)
        self._inputs: set[Path] = set()

    def match_of(self, path: Path) -> Path | None:
        """The match that a resolved path is, or lies in."""
        if not path.is_relative_to(self.base):
            return None
        names = path.relative_to(self.base).parts[: len(self._parts)]
        fits = len(names) == len(self._parts) and all(map(self._fits, names, self._parts))
        return self.base.joinpath(*names) if fits and not self._is_input(self.base.joinpath(*names)) else None

    def matches(self) -> list[Path]:
        found = self.base.glob("/".join(self._parts)) if self.has_wildcard else [self.base / self._parts[0]]
        return sorted(
            path for path in found if self.match_of(path) and path.exists() and not path.is_symlink()
        )

    def _is_input(self, match: Path) -> bool:
        return (
            match in self._inputs
            and not re.search(r"ckpt|checkpoint|last|best", match.name)
            and match.is_file()
        )

    def _fits(self, name: str, part: str) -> bool:
        is_hidden = name == SET_ASIDE or (name.startswith(".") and not part.startswith("."))
        return name == part or (self.has_wildcard and not is_hidden and fnmatchcase(name, part))


class ResumePattern(PathPattern):
    def __init__(self, job: JobSpec) -> None:
        assert job.resume_checkpoints is not None
        super().__init__(job.resume_checkpoints, job.workdir, job.output_dir)
        self.job = job.name
        self._names_the_best = "best" in self._parts[-1].lower()
        if self.has_wildcard:  # such as pretrained weights among the checkpoints
            words = (word.rpartition("=")[2] for word in job.arguments)
            self._inputs = {Path(os.path.realpath(os.path.join(job.workdir, word))) for word in words}
        inside, beside = (
            top / STORE / f"{self.base.name}.{job.name}" for top in (self.base, self.base.parent)
        )
        # A script may take every name in its folder of checkpoints for one of its own.
        self.store = inside if inside.exists() or not _may_leave(self.base, job) else beside

    def moved_link(self) -> Path | None:
        """Where it leads now, if it names a link such as `latest` that has been made or moved since."""
        if self.has_wildcard or not self._as_written.is_symlink():
            return None
        target = Path(os.path.realpath(self._as_written))
        return None if target == self.base / self._parts[0] else target

    def is_best(self, path: Path) -> bool:
        """A result among the checkpoints. It is sealed with them, and never resumed from or pruned."""
        match = self.match_of(path)
        return bool(match and self.has_wildcard and not self._names_the_best and "best" in match.name.lower())


def _may_leave(folder: Path, job: JobSpec) -> bool:
    """Whether the folder above it is the job's to write to, and can take hard links from it."""
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    mounts = (
        re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), line.split(" ")[4]) for line in lines
    )
    tops = {*mounts, *map(os.path.realpath, (job.workdir, job.output_dir, *job.volumes))}
    return str(folder) not in tops and os.access(next(filter(os.path.exists, folder.parents)), os.W_OK)


def is_store(folder: Path) -> bool:
    return folder.parent.name == STORE
