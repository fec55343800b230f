"""Hard links to a run's checkpoints, kept outside their folder while a script starts that may empty it."""

import contextlib
import hashlib
import os
import shutil
from functools import cached_property
from pathlib import Path

from hostprep.node.supervisor.output import say
from hostprep.protocol.checkpoint_folder import SET_ASIDE, STAGES, is_unfinished, steps_in
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.resume_pattern import is_store


class CheckpointLinks:
    def __init__(self, spec: JobSpec, folders: list[str]) -> None:
        """It touches no folder yet, whose volume may be away."""
        self._spec, self._named = spec, folders

    @cached_property
    def _output(self) -> Path:
        return Path(self._spec.output_dir).resolve()

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys([self._output, *map(Path, self._named)]))

    def make(self) -> bool:
        """Whether there is anything that may have to be put back."""
        return bool([folder for folder in self.folders if self.link(folder)])

    def restore(self, folder: Path, only: str = "") -> None:
        """Puts back what is missing, and lets go of the links, which would keep pruned files on the disk."""
        for place in self._places(folder):
            if os.path.isdir(place / only):
                # What a store lacks while it has others, a supervisor has pruned.
                is_pruned = is_store(folder) and steps_in(folder)
                if not is_pruned and _link_tree(place / only, folder / only):
                    say(f"put back what the script had deleted of hostprep's checkpoints in {folder / only}")
                shutil.rmtree(place / only)

    def restore_all(self, only: str = "") -> None:
        for folder in self.folders:
            self.restore(folder, only)

    def link(self, folder: Path) -> bool:
        # Put back without its mark, a save that was cut short could pass for a whole one.
        steps = [step for step in steps_in(folder) if not is_unfinished(folder, step)]
        names = [*(f"checkpoint-{step}" for step in steps), STAGES, SET_ASIDE]
        if not (names := [name for name in names if (folder / name).is_dir()]):
            return False
        for place in self._places(folder):
            try:
                place.mkdir(mode=0o700, exist_ok=True)
                for name in names:
                    _link_tree(folder / name, place / name)
            except OSError:  # another file system, or not this user's
                shutil.rmtree(place, ignore_errors=True)
            else:
                return True
        say(f"WARNING: {folder} takes no hard links, so a script that empties it loses its checkpoints")
        return False

    def _places(self, folder: Path) -> list[Path]:
        """From the safest to the last resort, which only `rm -rf FOLDER/*` spares."""
        spec = self._spec
        digest = hashlib.sha256(os.fsencode(f"{spec.name} {spec.rank} {folder}")).hexdigest()[:12]
        top = self._output if folder.is_relative_to(self._output) else folder
        parents = (spec.state_dir, top.parent, spec.workdir, top)
        return list(dict.fromkeys(Path(parent, f".hostprep-links-{digest}") for parent in parents))


def _link_tree(source: Path, target: Path) -> bool:
    """Whether any file was missing."""
    was_missing = False
    for parent, _, names in os.walk(source):
        inner = target / Path(parent).relative_to(source)
        inner.mkdir(parents=True, exist_ok=True)
        for name in names:
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                os.link(Path(parent, name), inner / name, follow_symlinks=False)
                was_missing = True
    return was_missing
