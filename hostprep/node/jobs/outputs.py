"""What a job has written, for `job checkpoints` and `job fetch`.

It is read with the rights of the job's user, who could otherwise plant a link to any of root's files.
"""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict, TypeVar

from hostprep.errors import RefusalError
from hostprep.node.jobs.status import spec_of, user_of
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.node.system.users import become
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import SET_ASIDE, STAGES, is_unfinished, stage_key, step_of, steps_in
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.requests import Span
from hostprep.protocol.resume_pattern import PathPattern, ResumePattern, is_store
from hostprep.runtime.checkpoints.copies import place_of

T = TypeVar("T")

_LARGEST_PIECE = 256 * 2**20
_ABANDONED_SECONDS = 3600
_DEADLINE_SECONDS = 600
_NOT_A_RESULT = re.compile(
    rf"checkpoint-\d+|{SET_ASIDE}|{STAGES}|\.(checkpoint-\d+\.saving|restoring|universal)"
    r"|\.hostprep-(checkpoints|script-files|(links|draft|probe)-.*)|\..*\.hostprep-previous"
)


class Checkpoint(TypedDict):
    step: int
    path: str
    state: str  # sealed, unsealed, unfinished, damaged or set_aside
    size: int
    time: float
    loss: float | None
    is_finite: bool
    is_extra: bool  # hostprep has added it unasked
    world_size: int | None
    run_id: str | None
    stage: int | None  # among all of the run's; None if it is set aside or another run's


class Listing(TypedDict):
    files: dict[str, tuple[int, int]]  # size, and time of change in nanoseconds
    piece_size: int


class Piece(TypedDict):
    path: str
    sha256: str
    left_out: list[str]  # changed since they were listed, or unreadable; zeros stand in their place


def checkpoints(machine: Machine, name: str, job: JobStatus) -> list[Checkpoint]:
    # A script that resumes through its own option may name its folders as hostprep does.
    named = [*job["folders"], *filter(None, [None if job["resume"] == "option" else job["output_dir"]])]

    def look() -> list[Checkpoint]:
        folders = dict.fromkeys(machine.path(folder).resolve() for folder in named)
        stages = [str(machine.path(key).resolve()) for key in job["stages"]]
        found: list[Checkpoint] = []
        for folder in folders:
            for pattern in ("checkpoint-*", f"{STAGES}/*/checkpoint-*", f"{SET_ASIDE}/*"):
                for path in folder.glob(pattern):
                    with contextlib.suppress(FileNotFoundError):  # it is being pruned
                        found += _described(path, folder, stages, job["run_ids"])
        return sorted(found, key=lambda each: ((each["stage"] or 1), each["step"], each["time"]))

    return _as_user_of(machine, name, look)


def _described(path: Path, folder: Path, stages: list[str], run_ids: list[str]) -> Iterator[Checkpoint]:
    if (step := step_of(Path(path.name.partition(".")[0]))) is None or not path.is_dir():
        return
    sizes, sealed = manifest.list_files(path), None
    try:
        sealed = manifest.read_manifest(path)
        is_whole = all(
            sizes.get(name) == file.size or manifest.is_note(name, file.size)
            for name, file in sealed.files.items()
        )
        state = "sealed" if is_whole else "damaged"
    except FileNotFoundError:
        state = "unfinished" if is_unfinished(path.parent, step) else "unsealed"
    except (ValueError, RefusalError):
        state = "damaged"
    key = stage_key(folder, sealed.train_call if sealed else 1)
    is_own = path.parent.name != SET_ASIDE and (sealed is None or sealed.run_id in ("", *run_ids))
    if path.parent.name == SET_ASIDE or step_of(path) is not None:
        yield Checkpoint(
            step=step,
            path=str(path),
            state="set_aside" if path.parent.name == SET_ASIDE else state,
            size=sum(sizes.values()),
            time=path.stat().st_mtime,
            loss=sealed.loss if sealed else None,
            is_finite=sealed is None or sealed.is_finite,
            is_extra=sealed is not None and sealed.is_extra,
            world_size=sealed.world_size if sealed else None,
            run_id=(sealed.run_id or None) if sealed else None,
            stage=[*stages, key].index(key) + 1 if is_own else None,
        )


def further_results(machine: Machine, name: str) -> dict[str, str]:
    """The files and folders outside the output folder, each with the path that it is to be fetched to."""
    if (spec := spec_of(machine, name)) is None:
        return {}

    def look() -> dict[str, str]:
        output, workdir = Path(spec.output_dir).resolve(), Path(spec.workdir).resolve()
        patterns = (PathPattern(text, spec.workdir, spec.output_dir) for text in spec.outputs)
        found = {match for pattern in patterns for match in pattern.matches()}
        if spec.resume_checkpoints:
            base = (pattern := ResumePattern(spec)).base
            is_the_scripts = not (workdir.is_relative_to(base) or output.is_relative_to(base))
            found |= {base} if is_the_scripts else _newest_own(pattern)
        outer = (path for path in found if not path.is_relative_to(output) and found.isdisjoint(path.parents))
        return {str(path): place_of(path, output, workdir) for path in sorted(outer) if path.exists()}

    return _as_user_of(machine, name, look)


def _newest_own(pattern: ResumePattern) -> set[Path]:
    """It may be all the result that a script has."""
    steps = steps_in(pattern.store)
    sealed = manifest.manifest_if_any(pattern.store / f"checkpoint-{steps[-1]}") if steps else None
    paths = (sealed.progress or {}).get("paths", []) if sealed else []
    return {pattern.base / path for path in paths} or set(pattern.matches())


def listing(machine: Machine, name: str, folder: str, only: list[str]) -> Listing:
    """Every file under the folder. Of the checkpoints in it, only the newest of a script's own."""
    spec = spec_of(machine, name)

    def look() -> dict[str, tuple[int, int]]:
        top, files = machine.path(folder), {}
        pattern = ResumePattern(spec) if spec and spec.resume_checkpoints else None
        newest = _newest_own(pattern) if pattern else set()
        # One without a number is a result, as is the best.
        older = (
            {at for at in pattern.matches() if re.search(r"\d", at.name) and not pattern.is_best(at)} - newest
            if pattern
            else set()
        )

        def is_wanted(parent: str, entry: str) -> bool:
            path = Path(parent).resolve() / entry
            if only and parent == str(top):
                return entry in only
            return (
                is_store(top.parent)
                or path in newest
                or not (path in older or _NOT_A_RESULT.fullmatch(entry))
            )

        for parent, folders, names in os.walk(top, onerror=_raise_unless_gone):
            folders[:] = [inner for inner in folders if is_wanted(parent, inner)]
            for path in (Path(parent, file) for file in names if is_wanted(parent, file)):
                if path.is_file():
                    status = path.stat()
                    files[str(path.relative_to(top))] = (status.st_size, status.st_mtime_ns)
        return files

    space = shutil.disk_usage(_stage_folder(machine).parent).free // 4
    return Listing(files=_as_user_of(machine, name, look), piece_size=max(min(_LARGEST_PIECE, space), 2**20))


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _stage_folder(machine: Machine) -> Path:
    own = [machine.path(top) for top in ("/run", f"/run/user/{os.geteuid()}")]
    return next((top for top in own if os.access(top, os.W_OK)), Path.home()) / "hostprep-fetch"


def stage(machine: Machine, name: str, token: str, folder: str, spans: list[Span]) -> Piece:
    """Lay the spans out in one file, under a name that only the asker knows. No spans clear it away."""
    stage_folder = _stage_folder(machine)
    stage_folder.mkdir(mode=0o711, exist_ok=True)
    for old in stage_folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if old.name == token or time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                old.unlink()
    if not spans:
        return Piece(path="", sha256="", left_out=[])

    with open(stage_folder / token, "xb", buffering=0) as staged:

        def copy() -> Piece:
            digest, left_out = hashlib.sha256(), []
            for file, offset, length, listed_time in spans:
                data = _read(machine.path(folder) / file, offset, length, listed_time)
                if data is None:
                    data = bytes(length)
                    left_out.append(file)
                digest.update(data)
                staged.write(data)
            return Piece(path=str(stage_folder / token), sha256=digest.hexdigest(), left_out=left_out)

        return _as_user_of(machine, name, copy)


def _read(path: Path, offset: int, length: int, listed_time: int) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
        file.seek(offset)
        data = file.read(length)
        if len(data) == length and os.fstat(file.fileno()).st_mtime_ns == listed_time:
            return data
    return None


def _as_user_of(machine: Machine, name: str, work: Callable[[], T]) -> T:
    user = user_of(machine, name)

    def call() -> T:
        become(user)
        return work()

    return within(_DEADLINE_SECONDS, f"the folder of job {name}", call)
