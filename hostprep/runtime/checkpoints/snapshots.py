"""Hard links to a save that a script has made by itself, which it can then neither overwrite nor delete.

A rank takes the snapshot, and the supervisor seals it. Several ranks may try at once. The first rename wins,
and that rank had not begun its next save.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import SET_ASIDE
from hostprep.protocol.resume_pattern import STORE, ResumePattern
from hostprep.runtime.checkpoints.file_formats import is_torch_archive, is_whole
from hostprep.runtime.checkpoints.overwrites import DRAFT_PREFIX

_LOG = re.compile(r".*\.(log|out|err|csv|tsv|jsonl)|.*tfevents.*|log\.txt|hostprep-(manifest|requirements).*")
# Names the newest checkpoint beside it, as DeepSpeed's and Megatron's do.
_POINTER = re.compile(r"latest([_.].*)?|last_checkpoint.*")
_BACKUP = re.compile(r"(^|[^a-z])(prev(ious)?|old|bak|backup)($|[^a-z])", re.IGNORECASE)
_LARGEST_POINTER = 2**10
# Python writes a smaller file in one piece.
_BUFFER_SIZE = 2**13
# The end of a torch archive holds checksums of its content.
_TAIL_SIZE = 2**16


@dataclass(frozen=True)
class Save:
    """What a snapshot is of. Paths are relative to the pattern's base."""

    step: int = 0
    paths: list[str] = field(default_factory=list)  # the first is what the script is handed
    changed: int = 0  # when its newest file was written, in nanoseconds by the file system's clock
    sizes: dict[str, int] = field(default_factory=dict)
    world_size: int = 1
    is_finite: bool = True
    ended: int = 0  # as `changed`, but with its notes
    digests: list[str] = field(default_factory=list)  # to know its matches again under other names


class Snapshots:
    def __init__(self, pattern: ResumePattern) -> None:
        self._pattern, self._base = pattern, pattern.base
        self.incoming = pattern.store / ".incoming"
        self._last = self.incoming / "last.json"

    def make_folders(self) -> None:
        # A link would open to others what the script keeps in a private folder.
        self._pattern.store.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.incoming.mkdir(exist_ok=True)

    def last(self) -> Save:
        """The one that training has gone on from."""
        try:
            return Save(**json.loads(self._last.read_bytes()))
        except (FileNotFoundError, ValueError):
            return Save()

    def set_last(self, save: Save) -> None:
        self.make_folders()
        draft = self._last.with_name(f".last-{os.urandom(8).hex()}")
        draft.write_text(json.dumps(asdict(save)))
        draft.replace(self._last)

    def current(self, step: int, written: Collection[Path], world_size: int) -> Save:
        """The matches with files that this process has `written`, or that others have since the last save."""
        since, times = self.last().changed, {each: changed_at(each) for each in self.resumable()}
        own = {match for match in map(self._pattern.match_of, written) if match in times}
        own = {match for match in own if any(file in written for file in files_of(match))}
        return self.described(
            step, [at for at, time in times.items() if time > since or (time and at in own)], world_size
        )

    def resumable(self) -> list[Path]:
        return [match for match in self._pattern.matches() if not self._pattern.is_best(match)]

    def described(self, step: int, matches: list[Path], world_size: int = 1) -> Save:
        times = {match: changed_at(match) for match in matches}
        digests = {match: digest_of(match) for match in matches}
        files = [*(file for match in matches for file in files_of(match)), *self.pointers()]
        best = sorted(filter(self._pattern.is_best, self._pattern.matches()), key=changed_at)[-1:]
        kept = [file for match in best for file in files_of(match) if is_whole(file) is not False]
        return Save(
            step,
            [str(match.relative_to(self._base)) for match in self._backups_last(times, digests)],
            max(times.values(), default=0),
            {str(file.relative_to(self._base)): file.stat().st_size for file in (*files, *kept)},
            world_size,
            ended=max((file.stat().st_mtime_ns for file in files), default=0),
            digests=list(digests.values()),
        )

    def pointers(self) -> list[Path]:
        files = (path for path in self._base.glob("la[st]*") if path.is_file() and not path.is_symlink())
        return [path for path in files if _is_pointer(path) and not self._pattern.match_of(path)]

    def is_being_written(self, save: Save) -> bool:
        """By a thread of some rank, while training goes on."""
        folders = [self._base / path for path in save.paths if (self._base / path).is_dir()]
        sharded = {Path(name).parent for name in save.sizes if name.endswith(".distcp")}
        has_drafts = any(any(folder.rglob(f"{DRAFT_PREFIX}*")) for folder in folders)
        # Only the first rank writes the metadata, once all have finished.
        is_first_node = os.environ.get("HOSTPREP_NODE_RANK", "0") == "0"
        described = {Path(name).parent for name in save.sizes if name.endswith(".metadata")}
        return has_drafts or (is_first_node and bool(sharded - described))

    def is_known_whole(self, save: Save) -> bool:
        """Without a further step to show it: it is the one file, or has all that the last save had, anew."""
        if not save.paths or self.is_being_written(save):
            return False
        if not self._pattern.has_wildcard and (only := self._base / save.paths[0]).is_file():
            return bool(is_whole(only))
        last = self.last()
        if self._shape(save) != self._shape(last):
            return False
        sizes = set(last.sizes.values())
        for name, size in save.sizes.items():
            if self._pattern.is_best(path := self._base / name):
                continue
            is_likely_whole = size in sizes or size < _BUFFER_SIZE or name.endswith(".metadata")
            verdict = is_whole(path)
            if path.stat().st_mtime_ns <= last.ended or not (is_likely_whole if verdict is None else verdict):
                return False
        return True

    def lacks_files(self, save: Save, other: Save | None = None) -> bool:
        return set(self._shape(save)) < set(self._shape(other or self.last()))

    def take(self, save: Save, is_final: bool) -> None:
        """One that is not final may be replaced by the same with more files."""
        target = self.incoming / f"{save.step}.{int(is_final)}"
        if not save.paths or target.exists():
            return
        self.make_folders()
        draft = Path(tempfile.mkdtemp(prefix=".taking-", dir=self.incoming))
        try:
            for name in save.sizes:
                duplicate(self._base / name, draft / "files" / name)
            (draft / "save.json").write_text(json.dumps(asdict(save)))
            draft.rename(target)
        except OSError:
            if not target.exists():  # or the rank that won has gone on, and changed the files
                raise
        else:
            if is_final:
                self.set_last(save)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def waiting(self) -> list[tuple[Save, Path]]:
        """With the folder of its files, oldest first."""
        found = sorted(self.incoming.glob("[0-9]*/files"), key=lambda files: _order(files.parent))
        return [(Save(**json.loads(files.with_name("save.json").read_bytes())), files) for files in found]

    def forget_before(self, step: int) -> None:
        """An emptied folder keeps its name for a while, against a rank that is late."""
        names = sorted(self.incoming.glob("[0-9]*"), key=_order)
        for folder in [each for each in names if _order(each)[0] < step][:-2]:
            shutil.rmtree(folder, ignore_errors=True)

    def _backups_last(self, times: dict[Path, int], digests: dict[Path, str]) -> list[Path]:
        """The others keep the order in which they were written."""
        last = self.last()

        def rank(match: Path) -> tuple[bool, bool, int]:
            is_earlier = times[match] <= last.changed or digests[match] in filter(None, last.digests)
            return is_earlier, bool(_BACKUP.search(match.name)), times[match]

        return sorted(times, key=rank)

    def _shape(self, save: Save) -> list[str]:
        return sorted(
            without_numbers(name) for name in save.sizes if not self._pattern.is_best(self._base / name)
        )


def is_state(path: Path, match: Path) -> bool:
    """Whether writing it is part of a save, and not only a note or a log."""
    return path == match or not (
        _LOG.fullmatch(path.name) or (path.suffix and manifest.is_note(path.name, 0))
    )


def files_of(match: Path, has_all_tags: bool = False) -> Iterator[Path]:
    """Without logs. A folder of DeepSpeed's holds a tag for each save, of which `latest` names one."""
    if not match.is_dir():
        yield match
    for parent, folders, names in os.walk(match):
        folders[:] = [name for name in folders if not name.startswith((STORE, SET_ASIDE, DRAFT_PREFIX))]
        tags = [name for name in folders if any(Path(parent, name).glob("*_states.pt"))]
        if len(tags) > 1 and "latest" in names and not has_all_tags:
            newest = Path(parent, "latest").read_text(errors="replace").strip()
            folders[:] = [name for name in folders if name == newest or name not in tags]
        paths = (Path(parent, name) for name in sorted(names) if not _LOG.fullmatch(name))
        yield from filter(Path.is_file, paths)


def changed_at(match: Path) -> int:
    """0 if it holds no state."""
    with contextlib.suppress(FileNotFoundError):  # the script is pruning it
        return max((file.stat().st_mtime_ns for file in files_of(match) if is_state(file, match)), default=0)
    return 0


def digest_of(match: Path) -> str:
    """Of its torch archives, and empty without any."""
    tails = []
    for path in filter(is_torch_archive, sorted(files_of(match))):
        with open(path, "rb") as file:
            file.seek(max(path.stat().st_size - _TAIL_SIZE, 0))
            tails.append(file.read(_TAIL_SIZE))
    return hashlib.sha256(b"".join(tails)).hexdigest() if tails else ""


def duplicate(source: Path, target: Path) -> None:
    """Notes and pointers are copied, since any program may rewrite those where they lie."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not (manifest.is_note(source.name, source.stat().st_size) or _is_pointer(source)):
        with contextlib.suppress(OSError):  # a file system without hard links
            return os.link(source.resolve(), target)
    shutil.copyfile(source, target)
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)
    return None


def _is_pointer(path: Path) -> bool:
    return bool(_POINTER.fullmatch(path.name)) and path.stat().st_size < _LARGEST_POINTER


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _order(folder: Path) -> list[int]:
    return [int(number) for number in folder.name.split(".")]
