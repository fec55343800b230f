"""Which of a run's files are results, and the name that each has in the copy."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hostprep.node.supervisor.saves import is_checkpoint, is_weights
from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.results_record import FILE_NAME
from hostprep.protocol.resume_pattern import PathPattern, ResumePattern, is_store
from hostprep.runtime.checkpoints.copies import place_of

_NEVER = re.compile(
    rf"{SET_ASIDE}|{FILE_NAME}|\.hostprep-.*|\..*\.hostprep-previous|\.nfs[0-9a-f]{{16,}}"
    r"|__pycache__|\.(git|cache|triton)"
    # Where programs keep credentials.
    r"|\.(env(\..*)?|netrc|git-credentials|ssh|aws|docker|config|huggingface)|rclone\.conf"
)


@dataclass(frozen=True)
class ResultFile:
    base: Path
    place: str  # of the base, in the copy
    inner: str
    is_named: bool = False  # by `outputs`

    @property
    def path(self) -> Path:
        return self.base / self.inner

    @property
    def name(self) -> str:
        return posixpath.join(self.place, self.inner)


class ResultFiles:
    def __init__(self, spec: JobSpec, state: JobState, private: Iterable[str | Path | None]) -> None:
        """Nothing in or under the `private` paths is a result."""
        self._spec, self._state = spec, state
        self._output, self._workdir = Path(spec.output_dir).resolve(), Path(spec.workdir).resolve()
        self._private = [Path(os.path.realpath(path)) for path in private if path]
        self._pattern = ResumePattern(spec) if spec.resume_checkpoints else None

    def named(self) -> list[ResultFile]:
        found = {}
        for text in self._spec.outputs:
            pattern = PathPattern(text, self._spec.workdir, self._spec.output_dir)
            for match in pattern.matches():
                for path in self._walk(match, has_checkpoints=True) if match.is_dir() else [match]:
                    found[path] = self._described(pattern.base, path, is_named=True)
        return [file for file in found.values() if self._may_go(file.path)]

    def all(self) -> list[ResultFile]:
        tops = dict.fromkeys(
            [self._output, *(Path(at) for at in self._state.folders if not is_store(Path(at)))]
        )
        found = {path: self._described(top, path) for top in tops for path in self._of_the_run(top)}
        found |= {path: self._described(path.parent, path) for path in self._saved() if path not in found}
        files = [file for path, file in found.items() if self._may_go(path) and not self._is_own_save(path)]
        return list({file.name: file for file in (*files, *self.named())}.values())

    def _of_the_run(self, top: Path) -> Iterator[Path]:
        """A folder that holds the job's code holds other files of the user's too."""
        since = self._state.began if self._workdir.is_relative_to(top) else None
        return (path for path in self._walk(top) if since is None or _changed_at(path) > since)

    def _saved(self) -> list[Path]:
        """Weights that the script has saved elsewhere, and what it has saved beside them."""
        saved = [path.parent.resolve() / path.name for path in map(Path, self._state.saved)]
        saved = [path for path in saved if not any(map(is_checkpoint, path.parts))]
        folders = {path.parent for path in saved if is_weights(path)} - {self._workdir}
        return [path for path in saved if is_weights(path) or path.parent in folders]

    def _walk(self, top: Path, has_checkpoints: bool = False) -> Iterator[Path]:
        for parent, folders, names in os.walk(top, onerror=_raise_unless_gone):
            here = Path(parent)
            # Where hostprep copies no checkpoints, the newest may be the only model.
            newest = [] if self._state.checkpoint else [f"checkpoint-{at}" for at in steps_in(here)[-1:]]
            folders[:] = [
                name
                for name in sorted(folders)
                if (has_checkpoints or name in newest or not is_checkpoint(name))
                and not (_NEVER.fullmatch(name) or here / name in self._private)
                and not os.path.exists(here / name / "pyvenv.cfg")
            ]
            yield from (here / name for name in sorted(names) if not is_checkpoint(name))

    def _is_own_save(self, path: Path) -> bool:
        """It is in a sealed checkpoint. The best one, or one that lacks a number, is a result too."""
        if not (self._pattern and (match := self._pattern.match_of(path))):
            return False
        is_result = self._pattern.has_wildcard and not re.search(
            r"\d", str(match.relative_to(self._pattern.base))
        )
        return bool(self._state.checkpoint) and not (is_result or self._pattern.is_best(path))

    def _may_go(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        is_private = any(map(real.is_relative_to, self._private))
        return real.is_file() and not (
            is_private or _NEVER.fullmatch(path.name) or _NEVER.fullmatch(real.name)
        )

    def _described(self, base: Path, path: Path, is_named: bool = False) -> ResultFile:
        place = place_of(base, self._output, self._workdir).rstrip("/")
        return ResultFile(base, place, str(path.relative_to(base)), is_named)


def _changed_at(path: Path) -> float:
    try:
        return path.lstat().st_ctime  # a file that the script has copied there keeps its older mtime
    except FileNotFoundError:
        return 0


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
