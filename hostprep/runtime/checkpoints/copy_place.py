"""Whether `checkpoints.copy_to` would outlast the disk of the folder that it is to protect."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.protocol.job_spec import JobSpec, is_folder
from hostprep.runtime.checkpoints.disks import Disks
from hostprep.runtime.checkpoints.rclone_settings import RcloneSettings

NO_BACKUP = "checkpoints.copy_to is no backup"
_USUAL_MOUNT_POINTS = ("/mnt", "/media")


class CopyPlace:
    def __init__(
        self, job: JobSpec, env: Mapping[str, str] | None = None, disks: Disks | None = None
    ) -> None:
        assert job.copy_to is not None
        self._where, self._name, self._disks = job.copy_to, job.name, disks or Disks()
        path: str | None = job.copy_to
        if not is_folder(job.copy_to):
            path = RcloneSettings.of(job.copy_to, os.environ if env is None else env).folder
        # None for a place that is not on this machine. The job's own folder there may be a link or a mount.
        self.folder = None if path is None else Path(job.workdir, path, job.name)

    def absence(self) -> str | None:
        volume = self.folder and self._disks.absent_volume(self.folder)
        return f"{volume} is not mounted, so copies would land on the disk below it" if volume else None

    def overlap(self, protected: Path) -> str | None:
        """What the copies certainly share with that folder."""
        if self.folder is None or self.absence():
            return None
        there, here = self._disks.backing(self.folder), self._disks.backing(protected)
        if there is None or here is None:
            return None
        if shared := there.parts & here.parts:
            return f"{self._where} and {protected} are both on {min(shared)}"
        is_same = there.mount.device == here.mount.device
        return f"{self._where} and {protected} are on the same file system" if is_same else None

    def doubt(self, protected: Path) -> str | None:
        """Why the copies may well be lost with that folder, or before it."""
        if self.folder is None or self.absence() or not (there := self._disks.backing(self.folder)):
            return None
        here = self._disks.backing(protected)
        if there.is_memory:
            return f"{self._where} is in memory, so a reboot erases it"
        if here and (shared := (there.under_images | there.parts) & (here.under_images | here.parts)):
            return f"{self._where} and {protected} both lie on {min(shared)} in the end"
        real = Path(os.path.realpath(self.folder))
        if there.mount.point == Path("/") and any(map(real.is_relative_to, _USUAL_MOUNT_POINTS)):
            return f"{self._where} is on the root disk, since no volume is mounted there"
        return None

    def require_apart_from(self, protected: Path) -> None:
        if overlap := self.overlap(protected):
            raise RefusalError(f"{NO_BACKUP}: {overlap}. {self.remedy}")

    @property
    def remedy(self) -> str:
        return other_place_remedy(str(self.folder) if self.folder and os.path.isdir(self.folder) else None)


def other_place_remedy(earlier: str | None) -> str:
    remedy = "Name a bucket or a folder on other storage, mount the volume that belongs there, or remove it."
    kept = f" Earlier copies stay in {earlier}; move that folder to the new place to keep them."
    return remedy + (kept if earlier else "")
