"""One launch of the job's command, from its start until none of its processes is left."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hostprep.node.supervisor import workspace
from hostprep.node.supervisor.ending import Ending
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.hangs import HangWatch
from hostprep.node.supervisor.kernel_watch import KernelWatch
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import masked, say
from hostprep.node.supervisor.own_save_wait import OwnSaveWait
from hostprep.node.supervisor.rank_watch import RankWatch
from hostprep.node.supervisor.rendezvous import Rendezvous
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import Heartbeat, RankError
from hostprep.protocol.job_spec import JobSpec

_LEFTOVER_GRACE_SECONDS = 5
_LOOK_AROUND_SECONDS, _STRANDED_SECONDS = 2, 1
# An error that a script got over long before its end is not why it ended.
_RECENT_SECONDS = 300
# An NFS server that has restarted opens no file for its grace period, which is 90 s by default.
_RECOVERY_SECONDS = 180


class Attempt:
    def __init__(
        self,
        spec: JobSpec,
        host: MemberHost,
        store: StateStore,
        rendezvous: Rendezvous,
        tick: Callable[[], None],
    ) -> None:
        self._spec, self._store, self._rendezvous, self._tick = spec, store, rendezvous, tick
        self._host, self._launcher, self._stop, self._clock = host, host.launcher, host.stop, host.clock
        self._channel = Channel(Path(spec.state_dir))
        self._hangs = HangWatch(spec, store.state, host.clock)
        self._ranks = RankWatch(host, store.state, self._channel, rendezvous)
        self._secrets = workspace.read_secrets(spec)
        self._heartbeat: Heartbeat | None = None
        self._spared: Heartbeat | None = None
        self._interruption: Failure | None = None
        self._stranded: set[int] = set()  # ranks that wait for a dead one
        self._has_runtime = self._has_signalled = False
        self._next_look = self._last_read = self._before_last_step = 0.0
        self._wall_before_last_step = 0.0
        self._stop_deadline: float | None = None
        self._last_beat = host.clock.monotonic()
        self.outage: Failure | None = None  # that answers for how it ended
        self._own_saves = OwnSaveWait(self._channel, host.launcher, host.clock)

    def run(self, safeguards: Safeguards | None) -> Ending:
        workspace.clear_build_locks(self._spec)
        self._safeguards, launcher = safeguards, self._launcher
        has_links = bool(safeguards and safeguards.before_launch())
        self._channel.open(self._store.runtime_config(has_links))
        if safeguards:
            safeguards.note_launch()
        self._kernel = kernel = KernelWatch(self._host.machine, self._clock)
        launched = self._clock.monotonic()
        self._relay = relay = launcher.start(self._spec, self._host.gpus, self._secrets)
        try:
            self._host.has_ranks = True
            self._pids = launcher.pids()
            self._watch()
            if launcher.status() and not self._interruption and (lapse := self._host.pool.lapse()):
                self._interrupt(lapse)  # the main thread has been quicker
            idle_seconds = self._hangs.quiet_seconds
            volumes = self._host.volumes
            self.outage = volumes.look() or self._rendezvous.outage_elsewhere() or self._recent_outage()
        finally:
            self.survivors = launcher.sweep()
            self._host.has_ranks = False
            output = relay.finish()
            self._ranks.close()
        self._store.absorb_stages(self._channel.stages())
        self._read_heartbeat()
        if (status := launcher.status()) is None:
            status = -signal.SIGKILL
        elif status == 0 and self._has_signalled:  # it has not run to its end
            status = -signal.SIGTERM
        if status:
            self._store.time.note_failure(idle_seconds if self._interruption else 0)
        kernel.close()
        since = self._before_last_step
        said = kernel.lines_since(since, self._pids, [gpu.address for gpu in self._host.gpus])
        for line in said[-20:] if status else ():
            say(f"kernel: {line}")
        end = relay.last_heard if self._interruption else self._clock.monotonic()
        recent = relay.lines_since(max(since, end - _RECENT_SECONDS))
        vanished = list(self._channel.ranks().values()) == ["inside"]
        oom_kill = kernel.oom_kill_since(since)
        unfinished = None if status or self._interruption else self._why_unfinished()
        ending = Ending(status, self._heartbeat, output, recent, said, oom_kill, self._interruption)
        errors, seconds = self._errors(), self._clock.monotonic() - launched
        ending = replace(ending, held_spare_memory=self._ranks.has_held_memory, was_warm=launcher.is_warm)
        return replace(ending, has_vanished=vanished, unfinished=unfinished, errors=errors, seconds=seconds)

    def _errors(self) -> list[RankError]:
        """Without those of an earlier command in a shell script, after which training went on."""
        secrets, errors = self._secrets.values(), self._channel.take_errors()
        step = self._heartbeat and self._heartbeat.step
        recent = [
            error
            for error in errors
            if error.time >= self._wall_before_last_step or (step and error.step in (step - 1, step))
        ]
        return [replace(error, traceback=masked(error.traceback, secrets)) for error in recent]

    def _why_unfinished(self) -> Failure | None:
        if self._channel.got_sigterm():
            return Failure("killed", "the script caught a SIGTERM and exited with status 0")
        return self._safeguards.why_unfinished() if self._safeguards else None

    def _watch(self) -> None:
        """Return once whatever is left may be killed."""
        while self._launcher.status() is None:
            if not self._keep_waiting():
                return
            if self._stop.made and not self._has_signalled and not self._ask_ranks_to_stop():
                self._launcher.terminate()
                self._has_signalled = True
        self._launcher.terminate()
        grace = self._clock.monotonic() + _LEFTOVER_GRACE_SECONDS
        while self._launcher.has_processes() and (self._has_signalled or self._clock.monotonic() < grace):
            if not self._keep_waiting():
                return

    def _ask_ranks_to_stop(self) -> bool:
        """Whether the stop is in better hands than a signal's."""
        stage = self._heartbeat and self._heartbeat.stage
        if stage != "training" and self._own_saves.goes_on(self._heartbeat):
            return True
        if stage == "looping":
            return False
        if stage != "training":
            # With the last steps in no checkpoint, the rest of the script may be all that keeps them.
            if self._has_runtime and self._store.unsaved_steps():
                self._spared = self._heartbeat  # which outlasts the ranks, whose launcher ends after them
            return self._heartbeat is not None and self._heartbeat == self._spared
        try:
            self._channel.request_stop()
        except OSError:
            return False
        return True

    def _keep_waiting(self) -> bool:
        self._tick()
        if loss := self._host.pool.lapse() or (self._safeguards and self._safeguards.loss_of_folder()):
            self._interrupt(loss)
            return False
        outage = self._host.volumes.outage
        if outage and outage.is_unmounted:  # the ranks would write to the disk below
            self._interruption = self._host.volumes.failure
            return False
        if self._safeguards and not outage:
            self._safeguards.serve()
        self._read_heartbeat()
        self._store.refresh()
        now = self._clock.monotonic()
        has_lost_a_rank = not all(os.path.exists(f"/proc/{pid}") for pid in self._ranks.reports)
        if now >= self._next_look or has_lost_a_rank:
            self._look_around()
            self._next_look = now + (_STRANDED_SECONDS if self._stranded else _LOOK_AROUND_SECONDS)
        if self._heartbeat is not None and self._heartbeat.stage in ("stopped", "refused"):
            return False
        if hang := self._hang():
            self._rendezvous.publish(failure=hang)
        failure = hang or self._rendezvous.interruption(self._hangs.quiet_seconds, self._stop.made)
        # Nodes without a save of their own leave a stop sooner.
        if failure and (hang or not (self._stop.made and self._own_saves.is_writing())):
            self._interrupt(failure)
            return False
        if self._stop.made:
            self._stop_deadline = self._stop_deadline or now + self._spec.stop_timeout
            if self._stop.at_once or now > self._stop_deadline:
                say("killing the job" + ("" if self._stop.at_once else ", which did not stop in time"))
                return False
        return True

    def _hang(self) -> Failure | None:
        hang = self._hangs.overdue(
            self._heartbeat, self._has_runtime, self._relay.last_heard, self._ranks.views
        )
        if self._recent_outage() or (hang and self._host.volumes.look()):
            self._hangs.excuse()
            return None
        return hang

    def _recent_outage(self) -> Failure | None:
        """One that the ranks have not yet shown to be over."""
        since = max(self._last_beat, self._clock.monotonic() - _RECOVERY_SECONDS)
        missed = self._host.volumes.last_missed
        return missed[1] if missed and missed[0] > since else None

    def _interrupt(self, failure: Failure) -> None:
        if failure.cause == "hang":
            failure = replace(failure, is_free=self._hangs.was_a_guess(self._ranks.views))
        self._interruption = failure
        say(f"{failure.reason}; its ranks:" if failure.cause == "hang" else failure.reason)
        if failure.cause == "hang":
            for line in self._launcher.stacks(self._channel):
                say(line)
            self._rendezvous.let_peers_dump_stacks()

    def _look_around(self) -> None:
        self._kernel.look()
        self._ranks.look()
        ranks = self._channel.ranks()
        self._pids |= {*ranks, *self._launcher.pids()}
        alive = self._launcher.running(ranks)
        self._has_runtime = bool(alive)
        # torchrun answers a rank's death with SIGTERM, which the others take for a stop that they can
        # never agree on. They have had since the last look to tell of their own errors.
        self._launcher.kill(self._stranded & alive)
        lost = [pid for pid in ranks if pid not in alive and ranks[pid] != "outside"]
        self._stranded = {pid for pid in alive if lost and ranks[pid] == "inside"}
        for pid in lost if alive else ():
            self._channel.sign_in(pid, "outside")

    def _read_heartbeat(self) -> None:
        began, last = self._clock.monotonic(), self._heartbeat
        if (heartbeat := self._channel.receive()) and heartbeat != last:
            if heartbeat.step != (last and last.step):
                self._before_last_step = self._last_read
                self._wall_before_last_step = self._clock.wall() - (began - self._last_read)
            if heartbeat.beats != (last and last.beats):
                self._last_beat = began
            for name in ("refusal", "copy_problem"):
                setattr(heartbeat, name, masked(getattr(heartbeat, name), self._secrets.values()))
            self._heartbeat = heartbeat
            self._store.absorb_stages(self._channel.stages())
            self._store.absorb(heartbeat)
        self._last_read = began
