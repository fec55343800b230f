"""Before a launch: refuses a `copy_to` that is no backup."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from hostprep.errors import HostprepError
from hostprep.node.supervisor.copying import visibility
from hostprep.node.supervisor.copying.results import ResultCopies
from hostprep.node.supervisor.output import masked, say
from hostprep.node.supervisor.workspace import read_secrets
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.resume_pattern import ResumePattern
from hostprep.runtime.checkpoints.copy_place import NO_BACKUP, CopyPlace

_OUTPUT_OPTION = re.compile(r"--(output|out|save|default[-_]root)[-_]dir")
_OUTPUT_IN_SOURCE = re.compile(
    r"""^[^#\n]*\b(?:(?:output|default_root)_dir|OUTPUT_DIR) *= *f?["'](/[^"'{\n]+)""", re.MULTILINE
)
_IMPORTS_TRAINER = re.compile(
    r"^\s*from (transformers|trl)\S* import (\([^)]*|.*)Trainer|^\s*(from|import) (pytorch_)?lightning\b",
    re.MULTILINE,
)
SAVES_ELSEWHERE = " If the script saves elsewhere, name that folder as output_dir."
_SHARE_IT = (
    "Name a bucket or a folder that all nodes mount, or remove it. Earlier copies stay on each node; move "
    "them to the new place to keep them."
)


def protected_folders(spec: JobSpec, state: JobState, place: CopyPlace) -> list[Path]:
    """Where the script saves, as far as that is known before it runs. The runtime judges the rest."""
    if spec.resume_checkpoints:
        return [ResumePattern(spec).base]
    if named := folder_named_in(spec.arguments):
        return [Path(spec.workdir, named)]
    # A folder in the source may be unused too, so it only ever puts a refusal off.
    apart = [at for at in folders_in_source(Path(spec.workdir), spec.command) if not place.overlap(at)]
    is_unknown = spec.runtime and chooses_its_folder(Path(spec.workdir), spec.command, spec.output_dir)
    return list(map(Path, state.folders)) or apart or ([] if is_unknown else [Path(spec.output_dir)])


def chooses_its_folder(workdir: Path, command: list[str], output_dir: str) -> bool:
    """A script with a Trainer that is never told the job's output folder. It shows its own before a step."""
    text = "\n".join([*command, *_sources(workdir, command)])
    return (
        bool(_IMPORTS_TRAINER.search(text)) and "HOSTPREP_OUTPUT_DIR" not in text and output_dir not in text
    )


def folders_in_source(workdir: Path, command: Iterable[str]) -> list[Path]:
    return [Path(at) for source in _sources(workdir, command) for at in _OUTPUT_IN_SOURCE.findall(source)]


def _sources(workdir: Path, command: Iterable[str]) -> list[str]:
    found = []
    for script in (word for text in command for word in text.split() if word.endswith(".py")):
        with contextlib.suppress(OSError):
            found.append((workdir / script).read_text(errors="replace"))
    return found


def folder_named_in(arguments: list[str]) -> str | None:
    words = [part for word in arguments for part in word.split("=", 1)]
    named = [value for option, value in itertools.pairwise(words) if _OUTPUT_OPTION.fullmatch(option)]
    return named[-1] if named and "$" not in named[-1] else None


class PlaceChecks:
    def __init__(self, spec: JobSpec, state: JobState, results: ResultCopies) -> None:
        self._spec, self._state, self._results, self._place = spec, state, results, results.place
        self._has_looked = False

    def require_other_disk(self) -> None:
        state, place = self._state, self._place
        # A run that is under way goes on without its copies, as it does while a bucket is away.
        if (absence := place.absence()) and state.ended is None:
            self._refuse(absence, "Mount it, or name another place.")
        folders = protected_folders(self._spec, state, place)
        for folder in folders:
            if overlap := place.overlap(folder):
                is_guess = not state.folders and folder == Path(self._spec.output_dir)
                self._refuse(overlap, place.remedy + (SAVES_ELSEWHERE if is_guess else ""))
        state.copy_warning = ""
        self._warn(absence or next(filter(None, map(place.doubt, folders)), None))

    def require_still_apart(self) -> None:
        """A volume may have been unmounted since."""
        folders = protected_folders(self._spec, self._state, self._place)
        for overlap in filter(None, map(self._place.overlap, folders)):
            raise OSError(overlap)

    def leave_token(self) -> str:
        """Empty if the place cannot be reached, which the first copy or restore then reports."""
        with contextlib.suppress(OSError):
            return visibility.leave_token(self._results.remote, self._spec.state_dir)
        return ""

    def remove_tokens(self) -> None:
        with contextlib.suppress(OSError):
            visibility.remove_tokens(self._results.remote)

    def require_token(self, token: str, first: str, is_current: Callable[[], bool]) -> None:
        where, folder = self._spec.copy_to, self._place.folder
        if not token or self._has_looked:
            return
        try:
            is_seen = visibility.sees_token(self._results.remote, token, folder)
        except OSError as error:
            problem = masked(str(error), read_secrets(self._spec).values())
            if self._state.ended is not None or folder is None:
                say(f"WARNING: cannot tell whether this node sees the copies in {where}: {problem}")
                return
            self._refuse(f"{first} can write to {where}, and this node cannot read it ({problem})", _SHARE_IT)
        if not (is_seen or is_current()):
            return
        self._has_looked = True
        if is_seen is None:
            self._warn(f"this node has not seen a file that {first} wrote to {where}")
        elif not is_seen:
            problem = f"this node does not see what {first} writes to {where}"
            self._refuse(problem, _SHARE_IT)

    def _warn(self, doubt: str | None) -> None:
        if doubt:
            self._state.copy_warning = doubt
            say(f"WARNING: checkpoints.copy_to may be no backup: {doubt}")

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        state = self._state
        state.copied_step, state.copy_problem = None, f"no backup: {problem}"
        state.results_copied = None if state.results_copied else state.results_copied
        raise HostprepError(f"{NO_BACKUP}: {problem}", remedy)
