"""Sealed checkpoints in a second place, from which a node that has lost its own can get them back.

As at home, the manifest is written last, and a folder without one does not count. All ranks call `by_leader`
and `in_turns`; the other methods are for the first of the ranks that share a folder.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Optional, TypeVar

from hostprep.atomic import sync
from hostprep.errors import RefusalError
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import aside_name, set_aside, steps_in
from hostprep.protocol.manifest import FILE_NAME, Manifest
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints.copy_place import CopyPlace
from hostprep.runtime.checkpoints.folder import EXTRA_KEPT, Checkpoints, surplus
from hostprep.runtime.checkpoints.remotes import remote_at

_NAME = re.compile(r"(?:stage-\d+\.)?checkpoint-(\d+)(?:\.ranks-\d+-\d+|\.node-\d+)?")

_RESTORING = ".restoring"
BEST_STEP = "best_step"  # in a manifest's progress

T = TypeVar("T")

Parts = dict[str, Manifest]  # by their folders' paths
# Gives the content of one of a checkpoint's files, or None.
ReadFile = Callable[[str], Optional[bytes]]


def place_of(folder: Path, output_dir: Path, workdir: Path) -> str:
    """A relative path that is the same on a replacement node, and another for each of a job's folders."""
    for top, prefix in ((output_dir, ""), (workdir, "_workdir")):
        if folder.is_relative_to(top):
            return posixpath.join(prefix, *folder.relative_to(top).parts)
    return posixpath.join("_root", *folder.parts[1:])


class Copies:
    def __init__(
        self,
        config: RuntimeConfig,
        checkpoints: Checkpoints,
        named_after: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        assert config.job.copy_to is not None
        self.where = config.job.copy_to
        self._checkpoints = checkpoints
        self._folder = folder = checkpoints.folder
        output = Path(config.job.output_dir).resolve()
        self._place = place_of(named_after or folder, output, Path(config.job.workdir).resolve())
        self._is_outside = not folder.is_relative_to(output)
        if Path(config.job.copy_to, config.job.name, self._place).resolve() == (named_after or folder):
            raise RefusalError(f"checkpoints.copy_to would copy {folder} onto itself. Name another volume.")
        self.place = CopyPlace(config.job, env)
        self._remote = remote_at(config.job.copy_to, config.job.name, env)
        self._verified: list[int] = []  # the sizes of the blocks
        self._asked_for: set[int] = set()  # steps that are known to be no extra saves
        self._judged: set[str] = set()  # names that are no later launch's
        sharers = checkpoints.sharers
        self.ending = "" if checkpoints.is_shared else f".ranks-{sharers[0]}-{sharers[-1]}"

    def by_leader(self, work: Callable[[], T]) -> T:
        try:
            return self._checkpoints.by_leader(work)
        except OSError as error:
            cause = "disk-full" if error.errno == errno.ENOSPC else "copy-unreachable"
            raise RefusalError(f"cannot use the copies in {self.where}: {error}", cause) from error

    def in_turns(self, work: Callable[[], None]) -> None:
        """For a change, since the nodes may or may not see the same copies."""
        ranks = self._checkpoints.ranks
        for leader in sorted(set(ranks.gather(self._checkpoints.sharers[0]))):
            self.by_leader(work if leader == ranks.rank else lambda: None)

    def all_parts(self) -> Parts:
        """The complete ones, of any stage and run."""
        return {name: part for name in self._listing() if (part := self._manifest(name))}

    def steps(self) -> list[int]:
        """Those of which some part is complete."""
        return sorted({part.step for part in self._own_parts().values()})

    def migrate(self, is_of_this_folder: Callable[[ReadFile], bool]) -> None:
        """Copies without a run id lie under the folder's last name, which other folders may have too."""
        if not self._is_outside:
            return
        for name in self._listing(self._folder.name):
            part, target = self._manifest(name), posixpath.join(self._place, posixpath.basename(name))
            read = partial(self._read, name)
            if part and not part.run_id and is_of_this_folder(read) and not self._manifest(target):
                self._remote.move(name, target)

    def upload(self, step: int) -> None:
        """The best one goes first if it was passed over: without it, a resumed run ends otherwise."""
        if (best := self._best_at(step)) != step and self._is_all_here(best):
            try:
                self._upload(best)
            except OSError:
                if self._is_all_here(best):  # or a better one has had it pruned meanwhile
                    raise
        self._upload(step)

    def drop_unfinished(self, step: int) -> None:
        if (name := self._own_name(step)) in self._listing() and not self._manifest(name):
            self._remote.delete(name)

    def _best_at(self, step: int) -> int:
        sealed = manifest.manifest_if_any(self._checkpoints.path(step))
        return int((sealed.progress or {}).get(BEST_STEP) or step) if sealed else step

    def _is_all_here(self, step: int) -> bool:
        if not (sealed := manifest.manifest_if_any(source := self._checkpoints.path(step))):
            return False
        return all(manifest.is_note(at, it.size) or (source / at).exists() for at, it in sealed.files.items())

    def _upload(self, step: int) -> None:
        source, name = self._folder / f"checkpoint-{step}", self._own_name(step)
        sealed = manifest.read_manifest(source)
        listed = self._listing()
        self._require_no_successor(listed)
        if name in listed:
            there = self._manifest(name)
            self._checkpoints.owner.require_no_successor([there])
            if there and there.save_id == sealed.save_id and there.files == sealed.files:
                if there != sealed:  # it has been adopted since
                    self._remote.upload(source, [FILE_NAME], name)
                return
            if there and there.run_id not in ("", sealed.run_id):
                raise RefusalError(f"{name} there belongs to another run ({there.run_id})")
            if there and there.train_call != sealed.train_call:
                self.set_aside([name])
            else:
                self._remote.delete(name)
        needed = [file for file, each in sealed.files.items() if not manifest.is_note(file, each.size)]
        notes = [file for file in sealed.files.keys() - needed if (source / file).exists()]
        self._remote.upload(source, [*needed, *notes], name)
        if missing := [file for file in needed if not (source / file).exists()]:
            raise FileNotFoundError(f"{source / missing[0]} is gone")  # which rclone passes over
        self._remote.upload(source, [FILE_NAME], name)

    def _require_no_successor(self, listed: Collection[str]) -> None:
        """Reading a bucket is slow, so it looks only at what is new among this node's names."""
        for name in listed if self._checkpoints.owner.launched else ():
            is_new = name.endswith(self.ending) and name not in self._judged
            if is_new and (part := self._manifest(name)):
                self._checkpoints.owner.require_no_successor([part])
                self._judged.add(name)

    def prune(self, limit: int | None, copied: int, has_extra: bool = False) -> None:
        """Once `copied` is there from every node. What this node still has stays there too."""
        listed = (step for name, step in self._listing().items() if name == self._own_name(step))
        own = sorted(step for step in listed if step <= copied)
        added = list(filter(self._is_extra, own)) if has_extra else []
        asked_for = [step for step in own if step not in added]
        keep = {copied, self._best_at(copied), *steps_in(self._folder)}
        for step in (*surplus(asked_for, limit or len(own), keep), *surplus(added, EXTRA_KEPT, keep)):
            part = self._manifest(self._own_name(step))
            self._checkpoints.owner.require_no_successor([part])
            if part is None or self._checkpoints.owner.owns(part):
                self._remote.delete(self._own_name(step))

    def _is_extra(self, step: int) -> bool:
        if step in self._asked_for:
            return False
        sealed = manifest.manifest_if_any(self._checkpoints.path(step)) or self._manifest(
            self._own_name(step)
        )
        if sealed and not sealed.is_extra:
            self._asked_for.add(step)
        return bool(sealed and sealed.is_extra)

    def set_aside(self, names: Collection[str]) -> None:
        for name in names:
            if name in self._listing():  # another node may see the same copies
                self._remote.move(name, posixpath.join(self._place, aside_name(posixpath.basename(name))))

    def set_aside_after(self, last: int) -> None:
        self.set_aside([name for name, part in self._own_parts().items() if part.step > last])

    def parts_for(self, step: int, needed_ranks: Callable[[Manifest], Collection[int]]) -> Parts:
        """The parts of one save that hold all that is needed here, or none."""
        names = sorted(name for name, found in self._listing().items() if found == step)
        names.sort(key=lambda name: name != self._own_name(step))
        owner = self._checkpoints.owner
        found = {name: part for name in names if (part := self._manifest(name)) and owner.owns(part)}
        for first, chosen in found.items():
            parts, lacking = {first: chosen}, set(needed_ranks(chosen)) - set(chosen.ranks)
            for name, part in found.items():
                if part.save_id == chosen.save_id and lacking & set(part.ranks):
                    parts[name], lacking = part, lacking - set(part.ranks)
            if not lacking:
                return parts
        return {}

    def restore(self, step: int, parts: Parts) -> str | None:
        """Returns what is wrong with the copy, in which case the checkpoint here is left as it is.

        What an earlier launch had downloaded of the same save is kept.
        """
        draft, whole = self._folder / _RESTORING, manifest.joined(list(parts.values()))
        mark = draft / f".save-{whole.save_id}-{step}"
        damage = self._download(parts, draft) if mark.exists() else "nothing is there"
        if damage:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            mark.touch()
            damage = self._download(parts, draft)
        if damage:
            shutil.rmtree(draft, ignore_errors=True)
            return damage
        for name in manifest.list_files(draft).keys() - whole.files.keys():
            (draft / name).unlink()
        manifest.write_manifest(draft, whole)
        set_aside(self._folder, step)
        draft.rename(self._folder / f"checkpoint-{step}")
        sync(self._folder)
        return None

    def restored_so_far(self) -> tuple[int, int] | None:
        """It changes while a restore gets on."""
        with contextlib.suppress(OSError):
            return sum(manifest.list_files(self._folder / _RESTORING).values()), len(self._verified)
        return None

    def _download(self, parts: Parts, draft: Path) -> str | None:
        files, sizes = manifest.joined(list(parts.values())).files, manifest.list_files(draft)
        wanted = {name for name, file in files.items() if sizes.get(name) != file.size}
        for name, part in parts.items():
            self._remote.download(name, sorted(wanted & part.files.keys()), draft)
            wanted -= part.files.keys()
        for name, expected in files.items():
            if damage := manifest.damage(draft, name, expected, self._verified.append):
                return damage
            if (draft / name).exists():
                sync(draft / name)
        return None

    def _own_name(self, step: int) -> str:
        stage = self._checkpoints.owner.stage
        prefix = "" if stage == 1 else f"stage-{stage}."
        return posixpath.join(self._place, f"{prefix}checkpoint-{step}{self.ending}")

    def _own_parts(self) -> Parts:
        return {name: part for name, part in self.all_parts().items() if self._checkpoints.owner.owns(part)}

    def _listing(self, place: str | None = None) -> dict[str, int]:
        place = self._place if place is None else place
        found = filter(None, map(_NAME.fullmatch, self._remote.folders(place)))
        return {posixpath.join(place, match[0]): int(match[1]) for match in found}

    def _read(self, name: str, file: str) -> bytes | None:
        return self._remote.read(f"{name}/{file}")

    def _manifest(self, name: str) -> Manifest | None:
        with contextlib.suppress(ValueError):
            text = self._read(name, FILE_NAME)
            return manifest.parse_manifest(text, f"{name} in {self.where}") if text else None
        return None
