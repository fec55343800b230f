"""What the lifecycle asks of the machine under it. A Ray worker answers some of it differently."""

from collections.abc import Callable

import psutil

from hostprep.node.jobs import preflight
from hostprep.node.supervisor import container, devices, processes, systemd, workspace
from hostprep.node.supervisor.background import Background
from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.launcher import Launcher
from hostprep.node.supervisor.signals import StopRequest
from hostprep.node.supervisor.spares.pool import NoSpares
from hostprep.node.supervisor.volume_watch import Volumes
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.queue import QueueEntry
from hostprep.protocol.resource_locks import ResourceLocks


class MemberHost:
    clock = Clock()

    def __init__(self, spec: JobSpec, launcher: Launcher) -> None:
        self.spec = spec
        self.launcher = launcher
        self.machine = Machine()
        self.gpus: list[devices.Gpu] = []
        self.stop = StopRequest()
        self.watchdog = systemd.Watchdog(self.clock)
        self.locks = ResourceLocks(spec.name)
        self.volumes = Volumes()
        self.queue_entry: QueueEntry | None = None  # of a job that was started with --queue
        self.pool = NoSpares()
        self.has_ranks = False  # or other processes of an attempt

    def obstacles(self, last_cause: str) -> list[preflight.Obstacle]:
        self.machine = Machine()  # readings are kept for as long as it is the same one
        return preflight.obstacles(self.spec, self.machine, last_cause)

    def prepare(self) -> None:
        workspace.prepare(self.spec)

    def get_ready(self, state: JobState) -> None:
        """Before each rendezvous. A follower's turn comes once its controller is ready."""

    def spec_for_launch(self) -> JobSpec:
        return self.spec

    def kill_job(self) -> None:
        """From any thread."""
        processes.kill_all(lambda: processes.running(psutil.Process().children(recursive=True)))
        container.remove(self.spec)

    def in_background(self, background: Background, task: Callable[[], None]) -> None:
        background.start(task)

    def is_shutting_down(self) -> bool:
        return systemd.is_shutting_down()
