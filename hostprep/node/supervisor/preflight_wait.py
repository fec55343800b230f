"""Holds a launch back until the node passes its preflight, has its port, and has no rank left over."""

import math

from hostprep.node.jobs.preflight import Obstacle
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rendezvous import Rendezvous
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.waits import Waits

_LOOK_AGAIN_SECONDS = (2, 30)  # at first, and at the most
# How long each may fail before a spare takes the rank. At a boot, GPUs can take a while to show.
_OF_HARDWARE = {
    **dict.fromkeys(("gpu.ecc", "gpu.memory", "gpu.recovery", "amd.ras", "job.processes"), 0),
    **dict.fromkeys(("gpu.count", "gpu.responds", "job.gpus"), 60),
}


class PreflightWait:
    def __init__(self, host: MemberHost, store: StateStore, rendezvous: Rendezvous, waits: Waits) -> None:
        self._host, self._store, self._rendezvous, self._waits = host, store, rendezvous, waits
        self._survivors: set[int] = set()

    def sweep_orphans(self) -> None:
        self._survivors = self._host.launcher.sweep_orphans()

    def note_survivors(self, pids: set[int]) -> None:
        self._survivors = pids
        if pids:
            say(f"WARNING: {self._unkillable().summary}")

    def wait(self) -> bool:
        """Whether it had to wait."""
        before = self._store.noted()
        pause, longest = _LOOK_AGAIN_SECONDS
        has_waited = False
        while found := self._obstacles(before.cause):
            has_waited = True
            self._host.launcher.dismiss_standby()  # a repair may need the driver unloaded
            reason = "; ".join(f"{each.summary} ({each.check})" for each in found)
            self._waits.show(Failure(found[0].cause, reason, self._remedy(found), before.last_output))
            self._rendezvous.publish_busy(reason)
            self._host.pool.report("checks", reason, _patience(found))
            self._waits.pause(pause)
            pause = min(pause + 1, longest)
        if has_waited:
            self._host.pool.report("checks", "")
            self._waits.say("the node is fit to train again")
            self._store.enter("running", before)
        return has_waited

    def _remedy(self, found: list[Obstacle]) -> str:
        spec = self._host.spec
        if not spec.job_file or _patience(found) == math.inf:
            return found[0].remedy
        command = f"hostprep job replace {spec.name} {spec.own_name}"
        return f"{found[0].remedy} Or `{command}` goes on with another host."

    def _obstacles(self, last_cause: str) -> list[Obstacle]:
        found = self._host.obstacles(last_cause)
        if problem := self._rendezvous.open():
            found.append(Obstacle("job.port", problem, "Give the job another `port`.", "port-in-use"))
        self._survivors = self._host.launcher.running(self._survivors)
        return [*found, self._unkillable()] if self._survivors else found

    def _unkillable(self) -> Obstacle:
        pids = ", ".join(map(str, sorted(self._survivors)))
        remedy = "It is probably stuck in a driver or on a mount: see dmesg, or reboot."
        return Obstacle("job.processes", f"process {pids} of the job cannot be killed", remedy, "unkillable")


def _patience(found: list[Obstacle]) -> float:
    checks = [each.check for each in found]
    return math.inf if "gpu.driver" in checks else min(_OF_HARDWARE.get(check, math.inf) for check in checks)
