"""What each of a job's ranks is doing: from its own report, its process, and the other nodes' word."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

import psutil

from hostprep.node.supervisor.clock import Clock
from hostprep.protocol.heartbeat import RankReport

# A rank reports every second, unless a call holds the GIL.
_SILENT_SECONDS = 8
_BUSY_SHARE_OF_A_CORE = 0.05
_IN_A_STEP = ("collective", "backward", "step", "data")


@dataclass(frozen=True)
class RankView:
    rank: int
    world_size: int
    host: str
    # Empty while it takes steps. Otherwise a `Place`, or: frozen, silent, or busy on the CPU.
    place: str = ""
    collectives: dict[str, int] = field(default_factory=dict)
    work_shares: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {self.host}"


@dataclass(frozen=True)
class _Look:
    time: float
    cpu_seconds: float
    pulse: int
    pulsed: float


class OwnRanks:
    """Those of this node."""

    def __init__(self, host: str, has_gpus: bool, clock: Clock) -> None:
        self._host, self._has_gpus, self._clock = host, has_gpus, clock
        self._looks: dict[int, _Look] = {}

    def look(self, reports: dict[int, RankReport]) -> list[RankView]:
        """`reports` are by process id."""
        views = []
        for pid, report in reports.items():
            with contextlib.suppress(psutil.Error):
                view = RankView(report.rank, report.world_size, self._host, work_shares=report.work_shares)
                place = self._place(psutil.Process(pid), report)
                views.append(replace(view, place=place, collectives=report.collectives) if place else view)
        return sorted(views, key=lambda view: view.rank)

    def _place(self, process: psutil.Process, report: RankReport) -> str:
        now, last = self._clock.monotonic(), self._looks.get(process.pid)
        pulsed = last.pulsed if last and last.pulse == report.pulse else now
        is_silent = now - pulsed > _SILENT_SECONDS
        used = _cpu_seconds(process) if is_silent or report.place else 0
        self._looks[process.pid] = _Look(now, used, report.pulse, pulsed)
        is_busy = last and used - last.cpu_seconds > _BUSY_SHARE_OF_A_CORE * (now - last.time)
        if is_silent and process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "frozen"
        if is_silent and report.place in (None, *_IN_A_STEP):
            return "busy" if is_busy else "silent"
        # A rank that waits for its GPU keeps a core busy.
        shows_work = report.place == "data" or (report.place in ("step", "backward") and not self._has_gpus)
        return "busy" if is_busy and shows_work else report.place or ""


def _cpu_seconds(process: psutil.Process) -> float:
    """With its data loader's workers."""
    seconds = 0.0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds += sum(each.cpu_times()[:4])
    return seconds


def encoded(views: list[RankView]) -> str:
    return json.dumps(list(map(asdict, views))) if views else ""


def decoded(texts: Iterable[str]) -> list[RankView]:
    """A later release may tell more."""
    known = RankView.__dataclass_fields__
    told = (fields for text in texts if text for fields in json.loads(text))
    return [RankView(**{name: value for name, value in each.items() if name in known}) for each in told]


def are_all(views: list[RankView]) -> bool:
    return bool(views) and sorted(view.rank for view in views) == list(range(views[0].world_size))


def frozen(views: list[RankView]) -> list[RankView]:
    return [view for view in views if view.place == "frozen"]


def are_stuck(views: list[RankView]) -> bool:
    """Whether every rank stands still within a step, so that none is doing what the others wait for."""
    return are_all(views) and all(view.place in (*_IN_A_STEP, "silent") for view in views)


def who_stopped(views: list[RankView]) -> str:
    """For a hang's reason. Empty if the ranks' reports do not tell."""
    for place, words in (("frozen", "was frozen"), ("silent", "gave no sign of life")):
        if found := [view for view in views if view.place == place]:
            return ", and ".join(f"{view.name} {words}" for view in found[:4])
    if not are_all(views) or len(views) == 1 or not all(view.collectives for view in views):
        return ""
    behind: dict[int, str] = {}
    for view in views:
        for group, own in view.collectives.items():
            if own < (furthest := max(other.collectives.get(group, 0) for other in views)):
                told = f"{view.name} stopped after collective {own}, and others had reached {furthest}"
                behind.setdefault(view.rank, told)
    # With several groups, a rank may be behind in one only because it waits in another.
    not_waiting = [view.rank for view in views if view.rank in behind and view.place != "collective"]
    if behind:
        return "; ".join(behind[rank] for rank in (not_waiting or list(behind))[:4])
    if not all(view.place in ("collective", "backward") for view in views):
        return ""
    return (
        "all ranks wait in the same collective, so suspect a GPU, the network, or ranks that make other calls"
    )
