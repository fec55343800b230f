"""The script's checkpoints where it looks for them, made to agree with the snapshot that it resumes from."""

import contextlib
import glob
import os
import re
import shutil
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.own_resume.store import BORROWED, Store, paths_of
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import aside_name
from hostprep.protocol.manifest import Manifest
from hostprep.runtime.checkpoints.file_formats import is_whole
from hostprep.runtime.checkpoints.snapshots import Save, changed_at, digest_of, duplicate, files_of
from hostprep.wording import some_of


class ScriptFolder:
    def __init__(self, store: Store) -> None:
        self._store, self._snapshots = store, store.snapshots
        self._pattern, self._base = store.pattern, store.pattern.base

    def put_in_place(self, sealed: Manifest | None) -> None:
        """Whatever is newer goes aside, since a script may look for the newest by itself."""
        self._set_aside(self._in_the_way(sealed))
        for name in sealed.files if sealed else ():
            assert sealed is not None
            source = self._store.path(sealed.step) / name
            if source.exists() and not os.path.lexists(self._base / name):
                duplicate(source, self._base / name)
        self._redirect_links(sealed)
        matches = self._snapshots.resumable()
        changed = max(map(changed_at, matches), default=0)
        files = [*(file for match in matches for file in files_of(match)), *self._snapshots.pointers()]
        ended = max((file.stat().st_mtime_ns for file in files), default=0)
        sizes = {name: file.size for name, file in sealed.files.items()} if sealed else {}
        for name in (sealed.progress or {}).get(BORROWED, []) if sealed else ():
            del sizes[name]  # or this node's next save would seem to lack them
        step, paths = (sealed.step, paths_of(sealed)) if sealed else (0, [])
        digests = [digest_of(match) for match in matches if str(match.relative_to(self._base)) in paths]
        self._snapshots.set_last(Save(step, [], changed, sizes, ended=ended, digests=digests))

    def unsealed(self, since: int) -> list[Save]:
        """The saves that hostprep has not seen being made, newest first."""
        matches = sorted((each for each in self._snapshots.resumable() if changed_at(each) > since), key=_age)
        saves: list[list[Path]] = []
        for match in matches:  # the files of one save, such as each rank's, begin with the same number
            if saves and match.is_file() and _numbers(match)[:1] == _numbers(saves[-1][0])[:1]:
                saves[-1].append(match)
            else:
                saves.append([match])
        return [self._snapshots.described(0, each) for each in reversed(saves)]

    def problem_of(self, save: Save, earlier: list[Save]) -> str | None:
        if cut := next((name for name in save.sizes if is_whole(self._base / name) is False), None):
            return f"{cut} is cut short"
        if self._snapshots.is_being_written(save) or any(
            self._snapshots.lacks_files(save, it) for it in earlier
        ):
            return "it lacks files"
        return None

    def is_that_of(self, save: Save, sealed: Manifest) -> bool:
        return all(self._is_as_sealed(self._base / name, sealed) for name in save.sizes)

    def require_own(self, save: Save) -> None:
        for path in self._store.folder.parent.glob(
            f"{glob.escape(self._base.name)}.*/checkpoint-*/{manifest.FILE_NAME}"
        ):
            sealed = manifest.manifest_if_any(path.parent)
            if sealed and sealed.job != self._pattern.job and save.paths[0] in paths_of(sealed):
                raise RefusalError(
                    f"{self._base / save.paths[0]} belongs to job {sealed.job}. Give this job another "
                    "folder, or restart it with --accept-changes to go on from that checkpoint.",
                    "another-run",
                )

    def _in_the_way(self, sealed: Manifest | None) -> list[Path]:
        own = {self._base / path for path in paths_of(sealed)} if sealed else set()
        since = (sealed.progress or {}).get("changed", 0) if sealed else -1
        found = [at for at in self._snapshots.pointers() if not (sealed and self._is_as_sealed(at, sealed))]
        for match in self._pattern.matches():
            if sealed and self._pattern.is_best(match):
                found += [match] if any(is_whole(file) is False for file in files_of(match)) else []
                continue
            if match not in own and (self._pattern.has_wildcard or match.is_file()):
                found += [match] if changed_at(match) > since or not changed_at(match) else []
                continue
            for file in files_of(match, has_all_tags=True):
                is_sealed = sealed and str(file.relative_to(self._base)) in sealed.files
                if not self._is_as_sealed(file, sealed) and (is_sealed or file.stat().st_mtime_ns > since):
                    found.append(file)
        return found

    def _is_as_sealed(self, path: Path, sealed: Manifest | None) -> bool:
        name = str(path.relative_to(self._base))
        if sealed is None or name not in sealed.files:
            return False
        source = self._store.path(sealed.step) / name
        return (source.exists() and source.samefile(path)) or manifest.fingerprint(path) == sealed.files[name]

    def _set_aside(self, paths: list[Path]) -> None:
        aside = self._store.folder / aside_name("unsealed")
        for path in paths:
            (target := aside / path.relative_to(self._base)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
            # A script may take a folder's existence for a checkpoint.
            with contextlib.suppress(OSError):
                for folder in list(path.relative_to(self._base).parents)[:-1]:
                    (self._base / folder).rmdir()
        if paths:
            names = some_of([str(path.relative_to(self._base)) for path in paths])
            say(f"set {names} aside in {aside}, since the job does not go on from there")

    def _redirect_links(self, sealed: Manifest | None) -> None:
        """Such as `last.pt`, if it led to what has been set aside."""
        for link in self._base.glob("*la[st]*"):
            if link.is_symlink() and not link.exists() and self._pattern.match_of(link.resolve()):
                link.unlink()
                if sealed:
                    link.symlink_to(paths_of(sealed)[0])


def step_in_name(save: Save) -> int | None:
    return next(iter(_numbers(Path(save.paths[0]))), None)


def _numbers(match: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", match.name)]


def _age(match: Path) -> tuple[list[int], int]:
    """A copy from elsewhere may have lost its time."""
    return _numbers(match)[:1], changed_at(match)
