"""Where hostprep keeps its own things on a node."""

import hashlib
import os
from dataclasses import dataclass

HOME = "/var/lib/hostprep"
LEDGER = f"{HOME}/ledger.json"
APPLIED = f"{HOME}/applied.json"
JOURNAL = f"{HOME}/journal"
LOCK = f"{HOME}/lock"
LEASE = f"{HOME}/lease.json"
GUARD = f"{HOME}/guard.json"
SCRATCH = f"{HOME}/scratch.json"
PROGRAMS = f"{HOME}/bin"
ENVIRONMENTS = f"{HOME}/envs"
JOBS = f"{HOME}/jobs"
UNITS = "/etc/systemd/system"
RUNTIME = "/run/hostprep"
REFRESHED = f"{RUNTIME}/refreshed"
PEER_KEY = "/etc/hostprep/peer_key"
JOB_VARIABLES = "/etc/hostprep/job.env"

# Written last, so an environment whose build was cut short is built again.
ENVIRONMENT_MARKER = ".hostprep-complete"
# What pip installed in it. The supervisor copies it into the job's output folder.
ENVIRONMENT_LOCK = "hostprep-requirements.lock"


def program(digest: str) -> str:
    """Named by content, so that upgrading hostprep never replaces code that a unit is running."""
    return f"{PROGRAMS}/hostprep-{digest[:16]}.pyz"


def container(state_dir: str) -> str:
    """The name of a job's container, which has to differ between a unit's job and `job run`'s."""
    return f"hostprep-{hashlib.sha256(os.fsencode(state_dir)).hexdigest()[:12]}"


@dataclass(frozen=True)
class JobPaths:
    name: str

    @property
    def folder(self) -> str:
        return f"{JOBS}/{self.name}"

    @property
    def spec(self) -> str:
        return f"{self.folder}/job.json"

    @property
    def code(self) -> str:
        return f"{self.folder}/code.tar.gz"

    @property
    def secrets(self) -> str:
        return f"{self.folder}/secrets.json"

    @property
    def peer_key(self) -> str:
        return f"{self.folder}/peer.key"

    @property
    def removed(self) -> str:
        return f"{self.folder}/removed.json"

    @property
    def start_token(self) -> str:
        return f"{self.folder}/start"

    @property
    def paused(self) -> str:
        return f"{self.folder}/paused"

    @property
    def hold(self) -> str:
        """Beside its folder, which the jobs of other users cannot enter."""
        return f"{HOME}/{self.name}.hold"

    @property
    def state_dir(self) -> str:
        return f"{self.folder}/state"

    @property
    def unit(self) -> str:
        return f"hostprep-job@{self.name}.service"

    @property
    def unit_file(self) -> str:
        return f"{UNITS}/{self.unit}"

    @property
    def volumes_unit_file(self) -> str:
        return f"{UNITS}/hostprep-volumes@{self.name}.service"
