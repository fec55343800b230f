"""A job that is to be deployed, and where its files go on a node."""

import hashlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hostprep.config.schema import HostConfig
from hostprep.jobs.environment import interpreters_at
from hostprep.jobs.file.schema import Job
from hostprep.jobs.gpus import usable_gpus
from hostprep.jobs.launch.spec import copy_target
from hostprep.node.probe.nvml import nvml
from hostprep.node.probe.storage import mounts
from hostprep.node.system.mounts import holding, is_own_disk
from hostprep.protocol.job_spec import Replacement, is_folder
from hostprep.protocol.job_status import Place
from hostprep.provision.host import Host
from hostprep.provision.resources import Note

Command = Literal["apply", "start", "restart"]

# The states from which each command starts a job.
STARTS_FROM = {
    "apply": ("pending",),
    "start": ("pending", "stopped", "failed"),
    "restart": ("pending", "stopped", "failed", "finished"),
}


@dataclass(frozen=True)
class Pool:
    """What all of a job's nodes and spares are told alike."""

    deployment: str = ""
    spares: Sequence[str] = ()
    by_hand: Sequence[str] = ()
    port: int = 0
    replacements: Sequence[Replacement] = ()
    addresses: Mapping[str, str] = field(default_factory=dict)  # as the job last had them
    is_open: bool = True  # to a spare that lacks the job


@dataclass(frozen=True)
class Deployment:
    job: Job
    code: bytes
    program: bytes
    command: Command
    token: str  # this run's; a node that has it has been started by this run
    locks: Mapping[str, str] = field(default_factory=dict)  # of the environments that other nodes have built
    remarks: Sequence[Note] = ()  # from holding it against all its nodes; an error keeps it from starting
    places: Mapping[str, Place] = field(default_factory=dict)  # by host, for a job that has run before
    key_holder: str | None = None  # a node that is not started anew, whose key the others need
    held: Note | None = None  # why a node that lacks the job is not to start it
    shared: str | None = None  # the folder that all its nodes share
    shared_runs: str | None = None  # in that, unless the configuration or the job's user rules it out
    unready: Mapping[str, Sequence[Note]] = field(default_factory=dict)  # by node, the volumes that it lacks
    is_to_queue: bool = False
    # These three are settled at the first look, since other jobs come and go.
    preferred: Sequence[str] | None = (
        None  # the inventory's hosts, in the order in which a new job takes them
    )
    position: int = 0  # in its nodes' queue; 0 waits for no other job
    keeps_turn: bool = False
    pool: Pool = Pool()
    unlike: Mapping[str, str] = field(default_factory=dict)  # by spare, why it could not take a rank
    # These are for `job replace`.
    chosen: Sequence[str] | None = None  # its nodes, in place of the job file's choice
    chosen_spares: Sequence[str] | None = None
    replacements: Sequence[Replacement] = ()
    secrets_holder: str | None = None  # a host that has its secrets, in place of this environment

    @property
    def name(self) -> str:
        return self.job.settings.name

    @property
    def part(self) -> str:
        """Its name in plans and ledgers."""
        return f"job.{self.name}"

    @property
    def subject(self) -> str:
        return f"job {self.name}"

    @property
    def code_digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()

    @property
    def leaving(self) -> list[str]:
        return [each["old"] for each in self.replacements]

    def place_on(self, host: Host) -> Place:
        return self.places.get(host.name) or configured_place(self.name, host.config)

    def new_place(self, config: HostConfig, is_shared: bool) -> Place:
        place = configured_place(self.name, config)
        if is_shared and self.shared_runs:
            place["runs_dir"] = self.shared_runs
        return place

    def layout_on(self, host: Host) -> "NodeLayout":
        return NodeLayout.of(self.job, self.place_on(host))

    def inherits_user_on(self, host: Host) -> bool:
        """Whether its user was once `training.user`, which a node that joins the job has to get too."""
        return not self.job.settings.user and self.place_on(host)["user"] != host.config.training.user


def configured_place(name: str, config: HostConfig) -> Place:
    training = config.training
    return Place(workdir=training.under_root(f"jobs/{name}"), runs_dir=training.runs, user=training.user)


@dataclass(frozen=True)
class NodeLayout:
    user: str
    workdir: str
    output_dir: str
    interpreters: list[str]  # where an existing environment's may be
    copy_folder: str | None

    @classmethod
    def of(cls, job: Job, place: Place) -> "NodeLayout":
        """The job file's own `output_dir` and `user` outrank the place."""
        settings, workdir = job.settings, place["workdir"]
        output_dir = settings.output_dir or f"{place['runs_dir']}/{settings.name}"
        copy_to = copy_target(settings, workdir)
        own_python = settings.python if settings.image is None else None
        return cls(
            user=settings.user or place["user"],
            workdir=workdir,
            output_dir=posixpath.normpath(posixpath.join(workdir, output_dir)),
            interpreters=interpreters_at(posixpath.join(workdir, own_python)) if own_python else [],
            copy_folder=copy_to if copy_to and is_folder(copy_to) else None,
        )

    @property
    def folders(self) -> list[str]:
        return [self.workdir, self.output_dir, *filter(None, [self.copy_folder])]

    def python_on(self, host: Host) -> str | None:
        return next((path for path in self.interpreters if host.snapshot.state("interpreter", path)), None)


def gpus_on(host: Host, job: Job) -> list[str]:
    return usable_gpus(host.snapshot, (host.config.training.env | job.variables).get("CUDA_VISIBLE_DEVICES"))


def indices_of(host: Host, gpus: Sequence[str]) -> list[str]:
    """One job may name a GPU by its index, and another by its UUID."""
    uuids = [card.get("uuid") or "" for card in host.snapshot[nvml]["gpus"]] if gpus else []
    return [next((str(at) for at, uuid in enumerate(uuids) if uuid.startswith(gpu)), gpu) for gpu in gpus]


def is_on_own_disk(host: Host, path: str) -> bool:
    return is_own_disk(holding(host.snapshot[mounts], path))
