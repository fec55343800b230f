"""The supervisor: runs one job on one node, restarts it, stops it cleanly and keeps its state."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.jobs.placement import Placement
from hostprep.node.supervisor import processes, systemd
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.launcher import launcher_for
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rendezvous import OneNodeBackend
from hostprep.node.supervisor.spares.exchange import TcpExchange
from hostprep.node.supervisor.spares.pool import Pool
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.supervision import MovedError, Supervision
from hostprep.node.supervisor.tcp import TcpBackend
from hostprep.node.supervisor.turn import TurnLostError
from hostprep.node.supervisor.volume_watch import VolumeWatch
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec
from hostprep.protocol.job_state import End
from hostprep.protocol.queue import QueueEntry

_GUARD_SECONDS = 0.25


def supervise(deployed: JobSpec, start_token: str, queue_entry: QueueEntry | None = None) -> int:
    """Run the job until it finishes or is stopped (0), or fails for good (EXIT_GAVE_UP).

    Call it from the main thread. A token that differs from the stored one is a start by the user.
    """
    processes.keep_capabilities_from_children()
    placement = Placement(deployed, Machine())
    spec, pool = placement.spec, None
    host = MemberHost(spec, launcher_for(spec))
    host.queue_entry = queue_entry
    with only_supervisor(spec), host.stop.on_signals():
        host.watchdog.start()
        store = StateStore(spec, host.clock)
        host.volumes = VolumeWatch(host.machine, spec, store)
        if spec.spares:
            pool = Pool(
                spec, placement.assignment, TcpExchange(spec, lambda: placement.addresses), host.clock
            )
        backend = TcpBackend(spec) if spec.peer_port and len(spec.hosts) > 1 else OneNodeBackend()
        supervision = Supervision(host, store, backend, placement, pool)
        runs = supervision.begin(start_token, systemd.boot_id())
        systemd.notify("READY=1")
        if not runs:
            say(f"not starting {spec.name}: its state is {store.state.phase}")
            return 0
        with systemd.keeping_awake(spec.name), contextlib.closing(host.locks):
            try:
                phase, why = _guarded(supervision)
            except TurnLostError as error:
                say(f"{spec.name} goes back into the queue: {error}")
                return os.EX_TEMPFAIL  # the unit starts it again
            except MovedError as error:
                say(f"the supervisor starts anew: {error}")
                return os.EX_TEMPFAIL
        supervision.leave(phase)
        say(f"{spec.name} {why.as_ending(phase)}")
        return EXIT_GAVE_UP if phase == "failed" else 0


def _guarded(supervision: Supervision) -> tuple[End, Failure]:
    """The main thread alone hears signals, so it leaves the job's folders to another: they may block."""
    ended: Future[tuple[End, Failure]] = Future()

    def run() -> None:
        try:
            ended.set_result(supervision.run())
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not ended.done():
        if given_up := supervision.serve():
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
