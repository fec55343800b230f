"""The supervisor: runs one job on one node, restarts it, stops it cleanly and keeps its state."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.supervisor import processes, systemd
from hostprep.node.supervisor.launcher import ColdLauncher
from hostprep.node.supervisor.lifecycle import Lifecycle
from hostprep.node.supervisor.member_host import MemberHost
from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.rendezvous import OneNodeBackend
from hostprep.node.supervisor.safeguards import Safeguards
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.tcp import TcpBackend
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec, Start


def supervise(spec: JobSpec, start_token: str) -> int:
    """Run the job until it finishes or is stopped (0), or fails for good (EXIT_GAVE_UP).

    Call it from the main thread. A token that differs from the stored one is a start by the user.
    """
    processes.keep_capabilities_from_children()
    host = MemberHost(spec, ColdLauncher(spec))
    with only_supervisor(spec), host.stop.on_signals():
        host.watchdog.start()
        store = StateStore(spec, host.clock)
        Safeguards(spec, store).recover()
        is_forced = start_token != store.state.start_token and Start.of(start_token).force
        runs = store.start(start_token, systemd.boot_id())
        store.save()
        systemd.notify("READY=1")
        if not runs:
            say(f"not starting {spec.name}: its state is {store.state.phase}")
            return 0
        backend = TcpBackend(spec) if spec.peer_port and len(spec.hosts) > 1 else OneNodeBackend()
        with systemd.keeping_awake(spec.name), contextlib.closing(host.locks):
            phase, why = Lifecycle(host, store, backend).run(is_forced)
        say(f"{spec.name} {why.as_ending(phase)}")
        return EXIT_GAVE_UP if phase == "failed" else 0


@contextlib.contextmanager
def only_supervisor(spec: JobSpec) -> Iterator[None]:
    with open(Path(spec.state_dir, "supervisor.lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostprepError(f"job {spec.name} is already running here", "Stop it first.") from None
        yield
