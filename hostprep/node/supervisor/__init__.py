"""The supervisor: runs one job on one node, restarts it, stops it cleanly and keeps its state."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.supervisor import processes, systemd
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.launcher import launcher_for
from hostprep.node.supervisor.lifecycle import Lifecycle
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rendezvous import OneNodeBackend
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.tcp import TcpBackend
from hostprep.node.supervisor.turn import Turn, TurnLostError
from hostprep.node.supervisor.volume_watch import VolumeWatch
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec, Start
from hostprep.protocol.job_state import End
from hostprep.protocol.queue import QueueEntry

_GUARD_SECONDS = 0.25


def supervise(spec: JobSpec, start_token: str, queue_entry: QueueEntry | None = None) -> int:
    """Run the job until it finishes or is stopped (0), or fails for good (EXIT_GAVE_UP).

    Call it from the main thread. A token that differs from the stored one is a start by the user.
    """
    processes.keep_capabilities_from_children()
    host = MemberHost(spec, launcher_for(spec))
    host.queue_entry = queue_entry
    with only_supervisor(spec), host.stop.on_signals():
        host.watchdog.start()
        store = StateStore(spec, host.clock)
        host.volumes = VolumeWatch(host.machine, spec, store)
        safeguards, outage = Safeguards(spec, store), host.volumes.look()
        safeguards.recover_state()
        if not outage:
            safeguards.recover_folders()
        is_new_start = start_token != store.state.start_token
        is_forced = is_new_start and Start.of(start_token).force
        runs = store.start(start_token, systemd.boot_id())
        store.state.is_queued |= is_new_start and queue_entry is not None
        turn = Turn(host, store)
        if runs:
            turn.show_at_start()
        if outage:
            store.show_outage(outage)
            safeguards.put_off_recovery()
        store.save()
        systemd.notify("READY=1")
        if not runs:
            say(f"not starting {spec.name}: its state is {store.state.phase}")
            return 0
        backend = TcpBackend(spec) if spec.peer_port and len(spec.hosts) > 1 else OneNodeBackend()
        with systemd.keeping_awake(spec.name), contextlib.closing(host.locks):
            lifecycle = Lifecycle(host, store, backend, safeguards if outage else None, turn)
            try:
                phase, why = _guarded(lifecycle, is_forced)
            except TurnLostError as error:
                say(f"{spec.name} goes back into the queue: {error}")
                return os.EX_TEMPFAIL  # the unit starts it again
        say(f"{spec.name} {why.as_ending(phase)}")
        return EXIT_GAVE_UP if phase == "failed" else 0


def _guarded(lifecycle: Lifecycle, is_forced: bool) -> tuple[End, Failure]:
    """The main thread alone hears signals, so it leaves the job's folders to another: they may block."""
    ended: Future[tuple[End, Failure]] = Future()

    def run() -> None:
        try:
            ended.set_result(lifecycle.run(is_forced))
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not ended.done():
        if given_up := lifecycle.guard.serve():
            return given_up
        wait([ended], _GUARD_SECONDS)
    return ended.result()


@contextlib.contextmanager
def only_supervisor(spec: JobSpec) -> Iterator[None]:
    with open(Path(spec.state_dir, "supervisor.lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostprepError(f"job {spec.name} is already running here", "Stop it first.") from None
        yield
