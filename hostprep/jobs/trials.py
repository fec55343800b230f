"""What local trials have left in a job's folder. On a node the job would take it for its own, and resume."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from hostprep.config.user_folders import user_folder
from hostprep.jobs.file.schema import Job
from hostprep.jobs.file.trial_folders import swept_folder
from hostprep.jobs.launch.recipe import local_data
from hostprep.protocol import job_state
from hostprep.protocol.checkpoint_folder import TRIALS_SUFFIX, step_of
from hostprep.protocol.resume_pattern import PathPattern

RUNS = "runs"
_LEFTOVER = re.compile(r"checkpoint-\d+|_set_aside|_stages|\.hostprep-.*|\.checkpoint-\d+\.saving")
_WEIGHTS = r"\.(pt|pth|ckpt|safetensors|bin|pkl)"
_OWN_CHECKPOINT = re.compile(rf"(ckpt|checkpoint|last|latest)([^a-z].*)?{_WEIGHTS}")
_OUTPUT_FLAG = re.compile(r"-*(?:\w+\.)*(?:out|output|save|log|logging)(?:[-_](?:dir|path|folder))?")


def local_state_dir(name: str, output_dir: Path) -> Path:
    """Keyed by the output folder, so that two runs which would write there meet at one lock."""
    digest = hashlib.sha256(os.fsencode(output_dir.resolve())).hexdigest()[:12]
    return user_folder("XDG_STATE_HOME", ".local/state") / "jobs" / f"{name}-{digest}"


def local_state(name: str, output_dir: Path) -> job_state.JobState | None:
    stored = local_state_dir(name, output_dir) / job_state.FILE_NAME
    return job_state.JobState.loads(stored.read_bytes(), str(stored)) if stored.exists() else None


class Trials:
    def __init__(self, job: Job, output_dir: Path) -> None:
        self._top = job.folder.resolve()
        self._output = output_dir.resolve()
        swept = swept_folder(str(self._output)) or self._output
        self._outputs = {self._output, Path(swept), Path(f"{swept}{TRIALS_SUFFIX}")} - {self._top}
        self._inputs = {path for name in _named(job) for path in self._inputs_at(name)}
        self._checkpoints = {path for path in self._inputs if step_of(path) is not None}
        saved = state.saved if (state := local_state(job.settings.name, output_dir)) else []
        self._saved = {Path(path).resolve() for path in saved if re.search(f"{_WEIGHTS}$", path)}
        option = job.settings.resume_option
        if pattern := option and PathPattern(option.checkpoints, str(self._top), str(self._output)):
            self._saved |= set(pattern.matches())
            self._inputs -= (
                set() if pattern.has_wildcard else set(pattern.matches())
            )  # named as where to save
        self._above_inputs = {parent for path in self._inputs for parent in path.parents}

    def has_left(self, path: Path, is_in_leftover: bool) -> bool:
        """Whether a trial has left `path`, and the job file does not name it."""
        if path in self._inputs or not self._checkpoints.isdisjoint(path.parents):
            return False
        is_a_run = path in self._outputs or (path.parent == self._top / RUNS and path.is_dir())
        is_saved = path in self._saved or bool(_OWN_CHECKPOINT.fullmatch(path.name))
        return is_in_leftover or is_a_run or is_saved or bool(_LEFTOVER.fullmatch(path.name))

    def holds_input(self, path: Path) -> bool:
        return path in self._above_inputs

    def _inputs_at(self, name: str) -> Iterator[Path]:
        written = Path(os.path.normpath(self._top / name))
        if name.startswith("/") or not os.path.exists(written):
            return
        for path in (written, written.resolve()):
            if self._top not in path.parents:
                continue
            inside = [each for each in (path, *path.parents) if self._top in each.parents]
            checkpoints = [each for each in inside if step_of(each) is not None]
            # Anything else in the job's own output folder is named as a place to write.
            if checkpoints or self._output not in inside:
                yield checkpoints[0] if checkpoints else path


def _named(job: Job) -> Iterator[str]:
    """Whatever in the job file could be the path of an input."""
    settings = job.settings
    texts = [*(settings.command or ()), *settings.args, *settings.setup, *settings.env.values()]
    code = settings.script or (settings.module or "").replace(".", "/")
    texts += [code, os.path.dirname(code), settings.deepspeed or "", settings.accelerate or ""]
    if recipe := settings.recipe:
        texts += [recipe.model, str(recipe.trainer.get("resume_from_checkpoint", ""))]
        texts += [os.path.relpath(path, job.folder) for path in local_data(job, is_here=False)]
    words = [word for text in texts for word in _words(job, text) if word]
    for before, word in itertools.pairwise(["", *words]):
        if not _OUTPUT_FLAG.fullmatch(before) or step_of(Path(word)) is not None:
            yield word


def _words(job: Job, text: str) -> list[str]:
    """A path may hold spaces, and a shell line or a JSON value may hold paths."""
    flag, _, value = text.partition("=")
    if os.path.exists(job.folder / text):
        return [text]
    if value and os.path.exists(job.folder / value):
        return [flag, value]
    return re.split(r"""[\s=,;:'"()\[\]{}]+""", text)
