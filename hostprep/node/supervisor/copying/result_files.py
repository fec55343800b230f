"""Which of a run's files are results, and the name that each has in the copy."""

import contextlib
import math
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hostprep.node.supervisor.saves import (
    MOST_REMEMBERED,
    Period,
    describes_a_model,
    is_checkpoint,
    is_weights,
    saved_files,
)
from hostprep.protocol.channel import Channel
from hostprep.protocol.checkpoint_folder import SET_ASIDE, step_of
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.manifest import manifest_if_any
from hostprep.protocol.results_record import FILE_NAME
from hostprep.protocol.resume_pattern import PathPattern, ResumePattern, is_store
from hostprep.runtime.checkpoints.copies import place_of
from hostprep.runtime.checkpoints.file_formats import is_torch_archive

_NEVER = re.compile(
    rf"{SET_ASIDE}|{FILE_NAME}|\.hostprep-.*|\..*\.hostprep-previous|\.nfs[0-9a-f]{{16,}}"
    r"|__pycache__|\.(git|cache|triton)|lost\+found|\.(snapshot|zfs)"
    # Where programs keep credentials.
    r"|\.(env(\..*)?|netrc|git-credentials|ssh|aws|docker|config|huggingface)|rclone\.conf"
)
_EXPORTED = re.compile(r"\.(onnx|joblib|nemo|pb|tflite|pte|pt2|mlmodel|engine|hdf5|pdparams)$", re.IGNORECASE)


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
        self._sealed = manifest_if_any(Path(state.checkpoint)) if self._pattern and state.checkpoint else None
        # hostprep copies their checkpoints as such. Anywhere else, the newest may be the only model.
        folders = [*state.folders, os.path.dirname(state.checkpoint)] if state.checkpoint else []
        self._sealed_in = {Path(folder).resolve() for folder in folders}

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
        found |= {path: self._described(top, path) for top in tops for path in self._behind_links(top, found)}
        files = [file for path, file in found.items() if self._may_go(path) and not self._is_own_save(path)]
        return list({file.name: file for file in (*files, *self.named())}.values())

    def _of_the_run(self, top: Path) -> Iterator[Path]:
        """A folder that holds the job's code holds other files of the user's too."""
        since = self._state.began if self._workdir.is_relative_to(top) else None
        return (path for path in self._walk(top) if since is None or _changed_at(path) > since)

    def _saved(self) -> list[Path]:
        """Weights that the script has saved elsewhere, and what it has saved beside them."""
        saved = list(map(Path, self._state.saved))
        if len(saved) >= MOST_REMEMBERED:
            noted = [path for _, path in Channel(Path(self._spec.state_dir)).saves()]
            saved += saved_files(self._spec, Period(self._state.began or 0, math.inf), noted)
        saved = [path.parent.resolve() / path.name for path in saved]
        left_out = {
            at for at in {at for path in saved for at in (path, *path.parents)} if self._is_left_out(at)
        }
        saved = [path for path in saved if left_out.isdisjoint((path, *path.parents))]
        models = set(filter(_is_model, saved))
        folders = {path.parent for path in models}
        beside = (path for folder in folders for path in folder.glob("*") if describes_a_model(path))
        return [
            *(path for path in saved if path in models or path.parent in folders - {self._workdir}),
            *filter(self._is_new, beside),
        ]

    def _behind_links(self, top: Path, found: Iterable[Path]) -> Iterator[Path]:
        """A model that the run has saved through a link to a folder. Other links lead to its data."""
        known = {path.parent for path in found}
        for link in (at for at in self._walk(top) if os.path.islink(at) and os.path.isdir(at)):
            if link.resolve().is_relative_to(top) or _NEVER.fullmatch(link.resolve().name):
                continue
            new = [path for path in self._walk(link) if self._is_new(path)]
            folders = {path.parent for path in new if _is_model(path)}
            folders = {folder for folder in folders if folder.resolve() not in known}
            yield from (path for path in new if path.parent in folders)

    def _walk(self, top: Path, has_checkpoints: bool = False) -> Iterator[Path]:
        """Its files, and its links to folders."""
        for parent, folders, names in os.walk(top, onerror=self._raise_unless_foreign):
            here = Path(parent)
            folders[:] = [
                name
                for name in sorted(folders)
                if (has_checkpoints or not self._is_left_out(here / name))
                and not (_NEVER.fullmatch(name) or here / name in self._private)
                and not os.path.exists(here / name / "pyvenv.cfg")
            ]
            paths = [here / name for name in sorted(names)]
            yield from (path for path in paths if not self._is_left_out(path))
            yield from (here / name for name in folders if (here / name).is_symlink())

    def _is_left_out(self, path: Path) -> bool:
        """As a checkpoint."""
        if not is_checkpoint(path.name):
            return False
        if (step := step_of(path)) is None or path.parent.resolve() in self._sealed_in:
            return True
        return any((step_of(other) or 0) > step for other in path.parent.glob("checkpoint-*"))

    def _is_new(self, path: Path) -> bool:
        return _changed_at(path) > (self._state.began or 0)

    def _raise_unless_foreign(self, error: OSError) -> None:
        """The run cannot have saved in a folder that has been closed to it since before it began."""
        is_foreign = isinstance(error, PermissionError) and not self._is_new(Path(error.filename))
        if not (is_foreign or isinstance(error, FileNotFoundError)):
            raise error

    def _is_own_save(self, path: Path) -> bool:
        """It is in a sealed checkpoint. The best one, or one that lacks a number, is a result too."""
        if not (self._pattern and (match := self._pattern.match_of(path))):
            return False
        is_result = self._pattern.has_wildcard and not re.search(
            r"\d", str(match.relative_to(self._pattern.base))
        )
        if self._sealed and str(path.relative_to(self._pattern.base)) not in self._sealed.files:
            # Saved after the last seal, as an exported model is.
            stamp = path.stat().st_mtime_ns
            is_result |= stamp > (self._sealed.progress or {}).get("changed", math.inf)
        return bool(self._state.checkpoint) and not (is_result or self._pattern.is_best(path))

    def _may_go(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        is_private = any(map(real.is_relative_to, self._private))
        is_foreign = not (os.access(real, os.R_OK) or self._is_new(real))
        return os.path.isfile(real) and not (
            is_foreign or is_private or _NEVER.fullmatch(path.name) or _NEVER.fullmatch(real.name)
        )

    def _described(self, base: Path, path: Path, is_named: bool = False) -> ResultFile:
        place = place_of(base, self._output, self._workdir).rstrip("/")
        return ResultFile(base, place, str(path.relative_to(base)), is_named)


def _is_model(path: Path) -> bool:
    """torch.save() takes any name, and its tutorials use `.tar`."""
    if is_weights(path) or _EXPORTED.search(path.name):
        return True
    with contextlib.suppress(OSError):
        return path.is_file() and is_torch_archive(path)
    return False


def _changed_at(path: Path) -> float:
    try:
        return path.lstat().st_ctime  # a file that the script has copied there keeps its older mtime
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return 0
