"""What a run has left besides its checkpoints: set aside for a new run, and kept once it has finished."""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.saves import Period, files_in, is_checkpoint, is_log, is_weights
from hostprep.protocol import paths
from hostprep.protocol.checkpoint_folder import SET_ASIDE, aside_name, set_aside, steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.resume_pattern import ResumePattern, is_store
from hostprep.wording import some_of

_FINISHED = "finished"
# Under it, a file from outside the output folder has its absolute path.
_ROOT = "_root"


class RunResults:
    def __init__(self, spec: JobSpec, state: JobState, period: Period) -> None:
        self._output = Path(spec.output_dir).resolve()
        self._workdir = Path(spec.workdir).resolve()
        self._state = state
        self._pattern = ResumePattern(spec) if spec.resume_checkpoints else None
        self._period = period
        self._copy = self._output / SET_ASIDE / _FINISHED

    def set_aside(self) -> None:
        """Nodes that share the folder do this at the same time, so any file may be gone already."""
        for folder in self._folders():
            for step in steps_in(folder):
                if self._period.has_changed(folder / f"checkpoint-{step}"):
                    with contextlib.suppress(FileNotFoundError):
                        set_aside(folder, step)
        if not (files := self._files()):
            return
        aside = self._output / aside_name("run")
        for path in files:
            target = aside / self._inner(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            # Elsewhere, a file that is not weights may be the user's own.
            is_the_runs = is_weights(path) or any(map(path.is_relative_to, self._own_folders()))
            with contextlib.suppress(FileNotFoundError):
                (shutil.move if is_the_runs else shutil.copy2)(path, target)
        self._remove_emptied({path.parent for path in files})
        say(f"a new run begins; the old one's files are in {aside}: {some_of(list(map(str, files)))}")

    def copy(self) -> None:
        """Before a finished run is launched again, since the rest of its script will write them again."""
        draft = self._copy.with_name(f".{_FINISHED}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            for path in self._files():
                if self._pattern and self._pattern.match_of(path):
                    continue  # it has its snapshots
                if not is_log(path, self._output if path.is_relative_to(self._output) else path.parent):
                    (draft / self._inner(path)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, draft / self._inner(path), follow_symlinks=False)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise HostprepError(
                f"the run has finished, and its results cannot be copied to {draft.parent}: {error.strerror}",
                "Free some disk space, or move the results elsewhere.",
            ) from error
        if draft.exists():
            draft.rename(self._copy)

    def settle(self, has_trained_on: bool) -> None:
        """After that launch. Only further steps give it the right to replace them."""
        if not self._copy.exists():
            return
        if has_trained_on:
            self._copy.rename(kept := self._output / aside_name(_FINISHED))
            say(f"the results from before the run trained on are in {kept}")
            return
        aside = self._output / aside_name("rerun")
        for copy in list(files_in(self._copy)):
            inner = copy.relative_to(self._copy)
            path = Path("/", *inner.parts[1:]) if inner.parts[0] == _ROOT else self._output / inner
            if path.exists() and not filecmp.cmp(copy, path, shallow=False):
                (aside / inner).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, aside / inner)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(copy, path)
        shutil.rmtree(self._copy)
        with contextlib.suppress(OSError):
            self._copy.parent.rmdir()
        if aside.exists():
            say(f"the run had finished, so its results stay; what this launch wrote over them is in {aside}")

    def _folders(self) -> list[Path]:
        return list(dict.fromkeys([self._output, *map(Path, self._state.folders)]))

    def _own_folders(self) -> list[Path]:
        return [
            folder
            for folder in self._folders()
            if not (self._workdir.is_relative_to(folder) or is_store(folder))
        ]

    def _files(self) -> list[Path]:
        inside = ((path, path.relative_to(top)) for top in self._own_folders() for path in files_in(top))
        found = [path for path, inner in inside if not any(map(is_checkpoint, inner.parts))]
        found += [path.resolve() for path in map(Path, self._state.saved)]
        return [
            path
            for path in dict.fromkeys(found)
            if self._period.has_changed(path) and path.name != paths.ENVIRONMENT_LOCK
        ]

    def _inner(self, path: Path) -> Path:
        is_inside = path.is_relative_to(self._output)
        return path.relative_to(self._output) if is_inside else Path(_ROOT, *path.parts[1:])

    def _remove_emptied(self, folders: set[Path]) -> None:
        """A script may take a folder's existence for a result."""
        tops = self._own_folders()
        inner = {each for folder in folders for each in (folder, *folder.parents)}
        for folder in sorted(inner - set(tops), reverse=True):
            if folder in folders or any(map(folder.is_relative_to, tops)):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
