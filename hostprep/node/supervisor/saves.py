"""Finds the files that an attempt has saved, and tells them from logs."""

import contextlib
import glob
import itertools
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hostprep.node.supervisor.output import say
from hostprep.protocol import paths
from hostprep.protocol.checkpoint_folder import SET_ASIDE, STAGES, TRIALS_SUFFIX
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.manifest import FILE_NAME
from hostprep.runtime.checkpoints import overwrites

_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|pkl|pickle|npz|h5|keras|msgpack|distcp|gguf)(\.|$)")
_OF_A_MODEL = re.compile(
    r"(.*_)?config\.json|.*\.index\.json|(tokenizer|vocab|added_tokens|special_tokens|chat_template).*"
    r"|merges\.txt|modules\.json|model_index\.json|.*\.(model|tiktoken)|\.metadata"
)
_LOG = re.compile(
    r"\.(log|out|err|pid|lock)(\.\d+)?$|tfevents"
    r"|(^|[^a-z])(logs?|metrics|loss|losses|history|stdout|stderr)([^a-z][^.]*)?(\.(txt|csv|tsv|jsonl?))?$"
)
_LOG_FOLDER = re.compile(r"(.*[_-])?logs?|wandb|tensorboard|tb|mlruns")
_NO_SAVES_INSIDE = re.compile(
    rf"__pycache__|node_modules|{SET_ASIDE}|.+{re.escape(TRIALS_SUFFIX)}|\.(git|cache|triton|hostprep-.*)"
)
_NAMES_A_SAVE = re.compile(r"model|ckpt|checkpoint|weight|state|result|save|best|last|final")
_NOT_FOR_OUTPUT = re.compile(r"CACHE|HOME|PATH$|TMP")
MOST_REMEMBERED = 200  # in the job's state
_LARGEST_NOTE = 2**16
# A job's arguments also name its data, which may be millions of files.
_MOST_LOOKED_AT, _MOST_IN_A_NAMED_FOLDER = 200_000, 5000


@dataclass(frozen=True)
class Period:
    since: float
    until: float

    def has_changed(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return self.since < path.lstat().st_mtime <= self.until
        return False


def is_weights(path: Path) -> bool:
    return bool(_WEIGHTS.search(path.name.lower()))


def describes_a_model(path: Path) -> bool:
    """Weights do not load without it."""
    return bool(_OF_A_MODEL.fullmatch(path.name))


def is_log(path: Path, top: Path) -> bool:
    if is_weights(path):
        return False
    folders = path.relative_to(top).parts[:-1]
    return bool(_LOG.search(path.name.lower())) or any(map(_LOG_FOLDER.fullmatch, folders))


def is_checkpoint(name: str) -> bool:
    """One of those that the runtime looks after, or its own bookkeeping."""
    return bool(
        re.fullmatch(
            rf"\.?checkpoint-\d+(\.saving)?|{STAGES}"
            r"|\.(restoring|universal|hostprep-(probe-.*|script-files))",
            name,
        )
    )


def files_in(top: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not _NO_SAVES_INSIDE.fullmatch(name))
        if "pyvenv.cfg" in names:
            folders.clear()
        yield from (Path(parent, name) for name in sorted(names))


def saved_files(spec: JobSpec, period: Period, noted: list[Path]) -> list[Path]:
    """`noted` are those that the runtime saw being saved, wherever they are. Weights come first."""
    output, workdir = Path(spec.output_dir), Path(spec.workdir)

    def changed(top: Path, most: int) -> Iterator[Path]:
        found = itertools.islice(files_in(top), most) if top.is_dir() else [top]
        return (path for path in found if period.has_changed(path) and _has_content(path))

    found = [path for path in noted if _has_content(path)]
    if not workdir.is_relative_to(output):
        found += [path for path in changed(output, _MOST_LOOKED_AT) if not is_log(path, output)]
    for path in changed(workdir, _MOST_LOOKED_AT):
        if not (_is_another_jobs(spec, path) or is_log(path, workdir) or _is_code_or_note(path)):
            found.append(path)
    # A file that is saved under a temporary name is renamed in the same folder.
    renamed_in = {path.parent for path in noted if not path.exists() and len(path.parts) > 3}
    for top in _named_paths(spec) | renamed_in:
        found += filter(is_weights, changed(top, _MOST_IN_A_NAMED_FOLDER))
    own = Path(spec.state_dir)
    found = [path for path in found if not path.is_relative_to(own) and path.name != paths.ENVIRONMENT_LOCK]
    found = [path for path in found if not _is_sealed_or_restoring(path)]
    return sorted(set(found), key=lambda path: (not is_weights(path), path))


def tidy_after(noted: list[tuple[int, Path]]) -> None:
    """After the saves that a kill has cut short. `noted` has the process and the path of each."""
    for pid, folder in {(pid, Path(os.path.realpath(path)).parent) for pid, path in noted}:
        overwrites.remove_drafts(folder, pid)
    for path in {path for _, path in noted}:
        with contextlib.suppress(OSError):
            if overwrites.settle(path):
                say(f"put the previous {path} back, since the save that replaced it was cut short")


def _is_sealed_or_restoring(path: Path) -> bool:
    """A new node gets its checkpoint before it knows of any stage. That is no save of the script's."""
    folders = (folder for folder in path.parents if is_checkpoint(folder.name))
    return any(folder.name == ".restoring" or os.path.exists(folder / FILE_NAME) for folder in folders)


def _is_another_jobs(spec: JobSpec, path: Path) -> bool:
    """Under `job run`, the jobs of one folder have their outputs side by side, and their states too."""
    runs = Path(spec.output_dir).parent
    if runs.name != "runs" or runs not in path.parent.parents:
        return False
    return any(Path(spec.state_dir).parent.glob(f"{glob.escape(path.relative_to(runs).parts[0])}-{'?' * 12}"))


def _named_paths(spec: JobSpec) -> set[Path]:
    values = [value for name, value in spec.env.items() if not _NOT_FOR_OUTPUT.search(name)]
    words = (word for text in (*spec.command, *values) for word in re.split(r"""[\s='";>]+""", text))
    outside = (Path(spec.workdir, word) for word in words if word.startswith(("/", "../")))
    named = {Path(os.path.normpath(path)) for path in outside}
    return {path for path in named if len(path.parts) > 2 and os.path.exists(path)}


def _has_content(path: Path) -> bool:
    """And is not where the supervisor's own output goes."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        is_own_output = any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
        return stat.S_ISREG(status.st_mode) and status.st_size > 0 and not is_own_output
    return False


def _is_code_or_note(path: Path) -> bool:
    """Under `job run`, the working folder is also where the user edits."""
    if path.suffix in (".py", ".sh", ".md", ".ipynb", ".yaml", ".yml", ".toml", ".swp"):
        return True
    if path.suffix not in ("", ".txt") or _NAMES_A_SAVE.search(f"{path.parent.name}/{path.name}".lower()):
        return False
    with contextlib.suppress(OSError):
        return path.stat().st_size < _LARGEST_NOTE and b"\0" not in path.read_bytes()
    return True
