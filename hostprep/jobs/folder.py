"""The job's folder as one archive, whose bytes depend on nothing but the files' names, modes and contents."""

import gzip
import io
import itertools
import os
import re
import stat
import tarfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pathspec import GitIgnoreSpec

from hostprep.config.textfile import read_text
from hostprep.errors import InputError
from hostprep.jobs.file.schema import Job
from hostprep.jobs.launch.recipe import local_data
from hostprep.jobs.trials import RUNS, Trials
from hostprep.protocol import ray_export
from hostprep.wording import size_text, some_of

IGNORE_FILES = (".gitignore", ".hostprepignore")

# No ignore file brings these back: they hold history, credentials or the fleet's own settings.
_NEVER = GitIgnoreSpec.from_lines(
    [".git", ".env", ".env.*", "__pycache__/", "group_vars/", "host_vars/", "ansible.cfg", "hostprep.yaml"]
)

# Of an environment, or of an export.
_SIGNS_OF_NO_CODE = ("pyvenv.cfg", "conda-meta", ray_export.FILE_NAME)

# Not set-user-ID, and not writable by all, as a folder from Windows shows its files.
_KEPT_BITS = 0o775

_OF_TOOLS = re.compile(rf"\..*|node_modules|wandb|{RUNS}")
_LARGE = 2**20
_MOST_MEASURED = 20_000

Fate = Literal["copied", "leftover", "ignored"]
Rules = list[tuple[Path, GitIgnoreSpec]]


def local_output_dir(job: Job) -> Path:
    """Where `job run` writes."""
    return job.folder / (job.settings.output_dir or f"{RUNS}/{job.settings.name}")


def pack(job: Job, private: Collection[Path] = ()) -> bytes:
    """`private` are files that must stay on the controller, such as the inventory."""
    folder = job.folder.resolve()
    with _reading():
        paths = [path for path, fate in _survey(job, private) if fate == "copied"]
        _check(job, folder, paths)
        return _archive(folder, paths)


def left_behind(job: Job) -> Iterator[tuple[str, str]]:
    """What does not travel although the job might miss it, and how to have it travel."""
    top = job.folder.resolve()
    with _reading():
        fates = dict(_survey(job, ()))
    left = [path.relative_to(top) for path, fate in fates.items() if fate == "leftover"]
    if names := [str(path) for path in sorted(left, key=lambda path: path.name.startswith("."))]:
        yield (
            f"what local runs have left is not copied: {some_of(names, 6)}",
            "To use one as an input, name its path in the job's `args` or `env`.",
        )
    sizes = Counter({path: _size_of(path) for path, fate in fates.items() if fate == "ignored"})
    if large := [
        f"{at.relative_to(top)} ({size_text(size)})" for at, size in sizes.most_common() if size >= _LARGE
    ]:
        yield (
            f"an ignore file keeps these from being copied: {some_of(large, 6)}",
            "If the job needs one, add the line '!PATH' to .hostprepignore, or put it on the nodes.",
        )


def _size_of(path: Path) -> int:
    """Of a folder's first files, since it may hold millions."""
    files = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    size = 0
    for file in (
        itertools.islice(files, _MOST_MEASURED) if path.is_dir() and not path.is_symlink() else [path]
    ):
        with suppress(OSError):
            size += file.lstat().st_size
    return size


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot copy {error.filename}: {error.strerror}"
        raise InputError(problem, "List it in .hostprepignore.") from None


def _rules_in(folder: Path) -> Rules:
    present = [folder / name for name in IGNORE_FILES if (folder / name).is_file()]
    try:
        return [(folder, GitIgnoreSpec.from_lines(read_text(path).splitlines())) for path in present]
    except ValueError as error:
        raise InputError(f"an ignore file in {folder} cannot be read: {error}") from None


def _rules_above(folder: Path) -> Rules:
    """Those of the enclosing repository, unless they ignore the job's folder as a whole."""
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    rules = [rule for parent in above for rule in _rules_in(parent)]
    return [] if _is_ignored(folder, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return False


def _survey(job: Job, private: Collection[Path]) -> Iterator[tuple[Path, Fate]]:
    """Without what never travels."""
    top, hidden = job.folder.resolve(), {path.resolve() for path in private}
    trials = Trials(job, local_output_dir(job))

    def walk(folder: Path, inherited: Rules, is_in_leftover: bool) -> Iterator[tuple[Path, Fate]]:
        rules = inherited + _rules_in(folder)
        for path in sorted(folder.iterdir()):
            mode = path.lstat().st_mode
            is_folder = stat.S_ISDIR(mode)
            if path in hidden or _is_ignored(path, is_folder, [(top, _NEVER)]):
                continue
            is_leftover = trials.has_left(path, is_in_leftover)
            is_no_code = is_folder and any(os.path.exists(path / sign) for sign in _SIGNS_OF_NO_CODE)
            if _is_ignored(path, is_folder, rules):
                if not (is_leftover or is_no_code or _OF_TOOLS.fullmatch(path.name)):
                    yield path, "ignored"
            elif is_leftover and not trials.holds_input(path):
                yield path, "leftover"
            elif is_folder and not is_no_code:
                yield from walk(path, rules, is_leftover)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                yield path, "copied"

    return walk(top, _rules_above(top), False)


def _check(job: Job, folder: Path, paths: list[Path]) -> None:
    sizes: Counter[str] = Counter()
    for path in paths:
        sizes[path.relative_to(folder).parts[0]] += path.lstat().st_size
    if sizes.total() > job.settings.max_upload:
        largest = ", ".join(f"{name} ({size_text(size)})" for name, size in sizes.most_common(3))
        raise InputError(
            f"{folder} holds {size_text(sizes.total())}, more than a job's folder may "
            f"({size_text(job.settings.max_upload)}). The largest: {largest}",
            f"List data and outputs in .hostprepignore, or raise max_upload in {job.path.name}.",
        )
    copied = set(paths)
    for name in _needed(job):
        if not name.startswith("/") and (folder / name).resolve() not in copied:
            raise InputError(
                f"{job.path}: {name} would not be copied: it is ignored, or outside the folder",
                f"Add the line '!{name}' to .hostprepignore, put the file itself there, "
                "or name its absolute path on the nodes.",
            )


def _needed(job: Job) -> Iterator[str]:
    if (script := job.settings.script) and (not job.settings.setup or (job.folder / script).exists()):
        yield script
    yield from (os.path.relpath(path, job.folder) for path in local_data(job, is_here=False))
    if (recipe := job.settings.recipe) and (job.folder / recipe.model).is_dir():
        weights = sorted(path.name for path in (job.folder / recipe.model).glob("*.safetensors"))
        yield from (os.path.join(recipe.model, name) for name in ("config.json", *weights))


def _archive(folder: Path, paths: list[Path]) -> bytes:
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for inner in sorted({above for path in paths for above in path.parents if folder in above.parents}):
            member = tarfile.TarInfo(inner.relative_to(folder).as_posix())
            member.type, member.mode = tarfile.DIRTYPE, inner.stat().st_mode & _KEPT_BITS
            # The others get the usual mode without being named.
            if member.mode & 0o755 != 0o755:
                archive.addfile(member)
        for path in paths:
            member, status = tarfile.TarInfo(path.relative_to(folder).as_posix()), path.lstat()
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                archive.addfile(member)
                continue
            member.size, member.mode = status.st_size, status.st_mode & _KEPT_BITS
            with path.open("rb") as stream:
                archive.addfile(member, stream)
    return buffer.getvalue()
