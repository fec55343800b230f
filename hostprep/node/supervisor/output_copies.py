"""Copies the job's `outputs` to `checkpoints.copy_to`, with each checkpoint and at the end of each launch."""

import contextlib
import posixpath
from pathlib import Path

from hostprep.node.supervisor import workspace
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.output import masked, say
from hostprep.node.supervisor.saves import files_in
from hostprep.protocol.checkpoint_folder import aside_name
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.resume_pattern import PathPattern
from hostprep.runtime.checkpoints.copies import place_of
from hostprep.runtime.checkpoints.remotes import Remote, remote_at

_FOLDER = "_outputs"


class OutputCopies:
    def __init__(self, spec: JobSpec, state: JobState) -> None:
        self._spec, self._state = spec, state
        self._folder = f"{_FOLDER}.node-{spec.rank}" if spec.rank else _FOLDER
        self._copied: dict[Path, tuple[int, int]] = {}  # each file's size and time
        self._checkpoint = state.checkpoint
        self._is_new_run = state.from_step == 0
        self.copier = Background()

    def serve(self) -> None:
        if self._state.checkpoint != self._checkpoint and not self.copier.is_busy:
            self._checkpoint = self._state.checkpoint
            self.copier.start(self.copy)

    def copy(self) -> None:
        spec, secrets = self._spec, workspace.read_secrets(self._spec)
        assert spec.copy_to is not None
        try:
            self._upload(remote_at(spec.copy_to, spec.name, workspace.environment(spec, secrets)))
        except OSError as error:
            problem = f"copying the outputs to {spec.copy_to} failed: {error}"
            self._state.copy_problem = masked(problem, secrets.values())
            say(f"WARNING: {self._state.copy_problem}")
        else:
            if self._state.copy_problem.startswith("copying the outputs"):
                self._state.copy_problem = ""

    def _upload(self, remote: Remote) -> None:
        spec = self._spec
        if self._is_new_run and self._folder in remote.folders(""):
            remote.move(self._folder, aside_name(self._folder))
        self._is_new_run = False
        for text in spec.outputs:
            pattern, changed = PathPattern(text, spec.workdir, spec.output_dir), {}
            for file in (
                it for match in pattern.matches() for it in (files_in(match) if match.is_dir() else [match])
            ):
                with contextlib.suppress(FileNotFoundError):
                    if (stamp := (file.stat().st_size, file.stat().st_mtime_ns)) != self._copied.get(file):
                        changed[file] = stamp
            if changed:
                place = place_of(pattern.base, Path(spec.output_dir).resolve(), Path(spec.workdir).resolve())
                names = [str(file.relative_to(pattern.base)) for file in changed]
                remote.upload(pattern.base, names, posixpath.join(self._folder, place).rstrip("/"))
                self._copied |= changed
