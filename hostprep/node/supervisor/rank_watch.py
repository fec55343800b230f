"""Follows all ranks through an attempt, shares this node's with the others, and warns of a slow one."""

from hostprep.node.supervisor import rank_states, stragglers
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rank_states import OwnRanks, RankView
from hostprep.node.supervisor.rendezvous import Rendezvous
from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import RankReport
from hostprep.protocol.job_state import JobState

_ASK_GPU_EVERY_SECONDS = 300
_NOTABLE_BYTES, _GRANULE = 2**26, 2**20


class RankWatch:
    def __init__(self, host: MemberHost, state: JobState, channel: Channel, rendezvous: Rendezvous) -> None:
        self.has_held_memory = False  # that the job could do without
        self.views: list[RankView] = []
        self.reports: dict[int, RankReport] = {}  # of this node's living ranks, by process id
        self._host, self._state, self._channel, self._rendezvous = host, state, channel, rendezvous
        self._own = OwnRanks(host.spec.own_name, bool(host.spec.gpus), host.clock)
        self._warnings: dict[int, tuple[float, str]] = {}  # the last of each rank, and its time

    def look(self) -> None:
        reports = self._channel.reports()
        self.reports = {pid: reports[pid] for pid in self._host.launcher.running(reports)}
        own = self._own.look(self.reports)
        self._rendezvous.publish(ranks=rank_states.encoded(own))
        self.views = own + rank_states.decoded(self._rendezvous.ranks_elsewhere())
        self._state.buffer_bytes = sum(report.buffer_bytes for report in self.reports.values())
        if not (self._state.is_short_of_memory or self._state.resume == "no" or self._host.stop.made):
            self._state.standby_bytes = self._host.launcher.keep_standby(self.reports) // _GRANULE * _GRANULE
        self.has_held_memory |= self._state.buffer_bytes + self._state.standby_bytes > _NOTABLE_BYTES
        slow = stragglers.slow_ranks(self.views)
        here = [report for report in self.reports.values() if report.rank in slow]
        self._state.slow_ranks = [self._warn(report, slow[report.rank]) for report in here]

    def close(self) -> None:
        self._rendezvous.publish(ranks="")
        self._state.slow_ranks, self._state.buffer_bytes, self._state.standby_bytes = [], 0, 0

    def _warn(self, report: RankReport, text: str) -> str:
        now, last, gpus = self._host.clock.monotonic(), self._warnings.get(report.rank), self._host.gpus
        if last and now - last[0] < _ASK_GPU_EVERY_SECONDS:
            return last[1]
        if report.local_rank < len(gpus):
            text += f"; {stragglers.throttling_text(gpus[report.local_rank])}"
        if last is None:
            say(f"WARNING: {text}")
        self._warnings[report.rank] = now, text
        return text
