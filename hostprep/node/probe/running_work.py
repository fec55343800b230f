"""What counts as running work. The planner asks, and the node asks again just before it acts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostprep.errors import UnreadableError
from hostprep.node.probe.processes import containers, gpu_processes
from hostprep.node.probe.records import jobs
from hostprep.protocol.job_state import ACTIVE
from hostprep.protocol.snapshot import Snapshot, SnapshotSection
from hostprep.protocol.top import SAMPLER_NAME

SECTIONS: list[SnapshotSection[Any]] = [jobs, containers, gpu_processes]

# Display servers, the driver's daemons and monitors, as the kernel cuts their names.
_NOT_WORK = {
    *("Xorg", "Xwayland", "gnome-shell", "gnome-remote-de", "kwin_wayland", "kwin_x11"),
    *("nvidia-persiste", "nvidia-powerd", "nvidia-imex", "nv-fabricmanage"),
    *("nvidia-smi", "nv-hostengine", "dcgm-exporter", "nvtop", SAMPLER_NAME),
}


@dataclass(frozen=True)
class Work:
    jobs: list[str]  # hostprep's own
    on_gpus: list[str]  # everybody else's
    containers: list[str]
    fragile: list[str]  # containers that a daemon-reload can rob of their GPUs

    @classmethod
    def on(cls, snapshot: Snapshot, expendable: Sequence[str]) -> "Work":
        try:
            return cls._seen_on(snapshot, expendable)
        except UnreadableError as error:
            unseen = [f"whatever runs ({error.message})"]
            return cls([], unseen, unseen, unseen)

    @classmethod
    def _seen_on(cls, snapshot: Snapshot, expendable: Sequence[str]) -> "Work":
        idle = _NOT_WORK | {name[:15] for name in expendable}
        known = {container["id"]: container for container in snapshot[containers]}
        running = [container for container in known.values() if container["name"] not in expendable]
        processes = [
            process
            for process in snapshot[gpu_processes]
            if not (process["job"] or process["only_draws"] or process["name"] in idle)
            and not (process["container"] in known and known[process["container"]]["name"] in expendable)
        ]
        named = {f"{process['name']} (pid {process['pid']})": process["container"] for process in processes}
        elsewhere = [name for name, container in named.items() if container not in (None, *known)]
        active = {name: job for name, job in snapshot.get(jobs, {}).items() if job["state"] in ACTIVE}
        return cls(
            jobs=[name for name, job in active.items() if not job.get("is_spare")],
            on_gpus=list(named) + [f"container {c['name']}" for c in running if c["gpus"]],
            containers=[f"container {c['name']}" for c in running],
            fragile=elsewhere + [f"container {c['name']}" for c in running if c["gpus"] == "hook"],
        )
