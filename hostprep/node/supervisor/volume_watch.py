"""Keeps track of whether the job's volumes are there, without ever blocking on one."""

import os
import threading
import time
from pathlib import Path

from hostprep.node.jobs.volumes import Outage, VolumeCheck
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.system.declared_mounts import DeclaredMount
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import mounts
from hostprep.protocol.job_spec import JobSpec, is_folder

_LOOK_SECONDS = 5


class Volumes:
    """Of a member whose scheduler sees to them."""

    outage: Outage | None = None
    last_missed: tuple[float, Failure] | None = None  # when and why, here or on another node

    @property
    def failure(self) -> Failure | None:
        outage = self.outage
        return Failure("volume", outage.reason, outage.remedy) if outage else None

    def poll(self) -> None:
        """Keeps `outage` current, and returns at once."""

    def look(self) -> Failure | None:
        """As of now. It takes seconds only when a volume has just stopped answering."""
        return self.failure

    def keeps_from_saving(self) -> bool:
        return self.outage is not None


class VolumeWatch(Volumes):
    def __init__(self, machine: Machine, spec: JobSpec, store: StateStore) -> None:
        self._machine, self._spec, self._store, state = machine, spec, store, store.state
        self._is_deployed, self._others = spec.code_archive is not None, _other_folders(spec)
        self._seen: dict[str, DeclaredMount] = {}
        self._check: VolumeCheck | None = None
        self._own = [spec.workdir, spec.output_dir, *_copy_folder(spec)] if self._is_deployed else []
        # Before that, a folder that cannot be made is a fault of the job file.
        self._expects_own = state.output_dir == spec.output_dir and state.began is not None
        self._lock = threading.Lock()

    def poll(self) -> None:
        self._update(time.monotonic() - _LOOK_SECONDS)

    def look(self) -> Failure | None:
        asked = time.monotonic()
        while not self._update(asked):
            time.sleep(0.005)
        return self.failure

    def keeps_from_saving(self) -> bool:
        outage = self.outage
        return outage is not None and outage.folder in self._saved_in()

    def _saved_in(self) -> list[str]:
        """A script may save outside its output folder, which shows only once it runs."""
        spec, state = self._spec, self._store.state
        return [
            spec.output_dir,
            *(state.folders if state.output_dir == spec.output_dir else []),
            spec.workdir,
        ]

    def _update(self, since: float) -> bool:
        """Whether `outage` holds for some time after `since`."""
        with self._lock:
            if check := self._check:
                has_ended, outage = check.has_ended(), check.outage()
                if not (has_ended or outage):
                    return False
                self.outage, self._seen = outage, dict(check.seen)
                self._expects_own = self._expects_own or bool(outage)
                # A look that hangs on a mount which has been replaced since may never end.
                if check.began >= since if has_ended else check.table == mounts(self._machine):
                    return True
            own = self._own if self._expects_own else []
            # In this order, since a look ends at the first volume that it misses.
            folders = dict.fromkeys([*self._saved_in(), *self._others])
            # Only a job's unit mounts what fstab marks as noauto.
            self._check = VolumeCheck(self._machine, folders, self._seen, own, self._is_deployed)
            return False


def _copy_folder(spec: JobSpec) -> list[str]:
    return [spec.copy_to] if spec.copy_to and is_folder(spec.copy_to) else []


def _other_folders(spec: JobSpec) -> list[str]:
    env = dict(os.environ) | spec.env
    cache = env.get("HF_HOME") or str(Path(os.path.expanduser("~"), ".cache/huggingface"))
    named = [None if spec.image else spec.python, cache, spec.datasets, *_copy_folder(spec), *spec.volumes]
    named += [spec.resume_checkpoints, *(word.rpartition("=")[2] for word in spec.command)]
    return [path for path in named if path and path.startswith("/")]
