"""The sealed snapshots of a script's own checkpoints on this node, each in a folder `checkpoint-N`."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from hostprep.atomic import replace_file, sync
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.manifest import Fingerprint, Manifest
from hostprep.protocol.resume_pattern import ResumePattern
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.snapshots import Save, Snapshots

T = TypeVar("T")

_READERS = 4
_LEAST_KEPT = 2
BORROWED = "borrowed"  # in a manifest's progress: the files that have been added from the first node's part


@dataclass(frozen=True)
class Launch:
    """What a seal says of the attempt that saved. It is kept, for a supervisor that comes later."""

    id: str = ""  # the same on all nodes
    run_id: str = ""
    start_id: str = ""
    boot_id: str = ""
    options: dict[str, str] = field(default_factory=dict)
    is_shared: bool = True
    borrowed: dict[str, list[int]] = field(default_factory=dict)  # sizes and times of another node's files


class Alone:
    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]


class Store:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.pattern = pattern = ResumePattern(spec)
        self.folder, self.snapshots = pattern.store, Snapshots(pattern)
        self._launch_file = Path(spec.state_dir, "launch.json")

    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, Alone())

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def manifests(self) -> dict[int, Manifest]:
        found = ((step, manifest.manifest_if_any(self.path(step))) for step in steps_in(self.folder))
        return {step: sealed for step, sealed in found if sealed}

    def last_launch(self) -> Launch:
        try:
            return Launch(**json.loads(self._launch_file.read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            return Launch()

    def begin(self, launch: Launch) -> None:
        replace_file(self._launch_file, json.dumps(asdict(launch)).encode(), mode=0o600)

    def borrowed_in(self, sealed: Manifest | None) -> dict[str, list[int]]:
        """The files that another node has saved, as they now lie in the script's folder."""
        if sealed is None or self._spec.rank == 0:
            return {}
        progress = sealed.progress or {}
        names = progress.get(BORROWED, []) if progress.get("node") == self._spec.rank else sealed.files
        return {name: list(stamp) for name in names if (stamp := _stamp(self.pattern.base / name))}

    def seal_waiting(self, launch: Launch) -> Iterator[Manifest]:
        for found, files in self.snapshots.waiting():
            save = _without_borrowed(found, files, launch)
            there = manifest.manifest_if_any(self.path(save.step))
            if there and there.files.keys() == save.sizes.keys() and _are_alike(files, self.path(save.step)):
                shutil.rmtree(files)
                continue
            try:
                sealed = self._seal(save, files, launch)
            except OSError:
                shutil.rmtree(files, ignore_errors=True)  # or it would hold up every later one
                raise
            yield sealed
            self.snapshots.forget_before(save.step)

    def drop_waiting(self) -> None:
        """But for one that a power cut has caught between its seal and its move."""
        for save, files in self.snapshots.waiting():
            if manifest.manifest_if_any(files):
                self._move_in(files, save.step)
        shutil.rmtree(self.snapshots.incoming, ignore_errors=True)

    def remove_if_empty(self, made: list[Path]) -> None:
        """With the folders that were `made` for it. A script may insist on making those itself."""
        shutil.rmtree(self.snapshots.incoming, ignore_errors=True)
        with contextlib.suppress(OSError):
            for folder in dict.fromkeys((self.folder, self.folder.parent, *made)):
                folder.rmdir()

    def remove_leftovers(self, *prefixes: str) -> None:
        for path in (at for prefix in (".pruned-", *prefixes) for at in self.folder.glob(f"{prefix}*")):
            _delete(path)

    def damage(self, step: int) -> str | None:
        try:
            files = manifest.read_manifest(self.path(step)).files
        except (FileNotFoundError, ValueError):
            return f"{manifest.FILE_NAME} is missing or damaged"
        with ThreadPoolExecutor(_READERS) as pool:
            found = pool.map(lambda name: manifest.damage(self.path(step), name, files[name]), sorted(files))
            return next(filter(None, found), None)

    def prune(self, is_shared: bool, busy: int | None) -> None:
        """Without `keep`, a snapshot lasts as long as the script keeps the checkpoint itself."""
        found, keep = self.manifests(), self._spec.keep
        # Nodes that seal by themselves may be one save apart.
        limit = max(keep or _LEAST_KEPT, 1 if is_shared else _LEAST_KEPT)
        kept = {*list(found)[-limit:], *[step for step in found if found[step].is_finite][-1:], busy}
        in_use = {path for step, sealed in found.items() if step in kept for path in paths_of(sealed)}
        for step in found.keys() - kept:
            own = [path for path in paths_of(found[step]) if self._is_still_at(path, found[step])]
            if own and not keep:
                continue
            # One without a number is not one of a series.
            for path in (path for path in own if path not in in_use and any(map(str.isdecimal, path))):
                _delete(self.pattern.base / path)
            _delete(self.path(step).rename(self.folder / f".pruned-{step}"))

    def _is_still_at(self, path: str, sealed: Manifest) -> bool:
        names = [name for name in sealed.files if Path(name).is_relative_to(path)]
        largest = max(names, key=lambda name: sealed.files[name].size)
        return _stamp(self.pattern.base / largest) == _stamp(self.path(sealed.step) / largest)

    def _seal(self, save: Save, files: Path, launch: Launch) -> Manifest:
        def sync_and_read(name: str) -> Fingerprint:
            sync(files / name)
            return manifest.fingerprint(files / name)

        with ThreadPoolExecutor(_READERS) as pool:
            fingerprints = dict(zip(save.sizes, pool.map(sync_and_read, save.sizes), strict=True))
        spec, ranks = self._spec, range(save.world_size)
        if not launch.is_shared:
            count = max(save.world_size // len(spec.hosts), 1)
            ranks = range(spec.rank * count, (spec.rank + 1) * count)
        sealed = Manifest(
            *(save.step, save.world_size, 1, fingerprints, list(ranks), f"{launch.id}-{save.step}"),
            is_finite=save.is_finite,
            run_id=launch.run_id,
            job=spec.name,
            start_id=launch.start_id,
            record={"options": launch.options},
            progress={"paths": save.paths, "changed": save.changed, "node": spec.rank},
        )
        manifest.write_manifest(files, sealed)
        self._move_in(files, save.step)
        return sealed

    def _move_in(self, files: Path, step: int) -> None:
        replaced = self.folder / f".pruned-{step}"
        _delete(replaced)
        with contextlib.suppress(FileNotFoundError):
            self.path(step).rename(replaced)
        files.rename(self.path(step))
        sync(self.folder)
        _delete(replaced)


def paths_of(sealed: Manifest) -> list[str]:
    return list((sealed.progress or {}).get("paths", []))


def _without_borrowed(save: Save, files: Path, launch: Launch) -> Save:
    """What this node was once sent and has not written since is of an earlier step."""
    stale = {name for name, stamp in launch.borrowed.items() if _stamp(files / name) in (None, tuple(stamp))}
    sizes = {name: size for name, size in save.sizes.items() if name not in stale}
    paths = [path for path in save.paths if any(Path(name).is_relative_to(path) for name in sizes)]
    if not (stale and paths):
        return save
    for name in stale:
        (files / name).unlink(missing_ok=True)
    return replace(save, paths=paths, sizes=sizes)


def _are_alike(one: Path, other: Path) -> bool:
    return all(_stamp(one / name) == _stamp(other / name) for name in manifest.list_files(one))


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
