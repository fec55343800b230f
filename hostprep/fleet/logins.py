"""What takes a connection of its own to one host: a login for the user, and a tunnel."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from hostprep.config.textfile import did_you_mean
from hostprep.errors import HostprepError, InputError, UnreachableError
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.route import Route
from hostprep.fleet.transport.session import Session, SessionError
from hostprep.wording import some_of

LOOPBACK = "127.0.0.1"


def route_to(fleet: Fleet, host: str) -> Route:
    hosts = fleet.inventory.hosts
    if host not in hosts:
        remedy = did_you_mean(host, list(hosts)) or f"The hosts are {some_of(list(hosts), 12)}."
        raise InputError(f"there is no host {host!r} in the inventory", remedy)
    if (route := hosts[host].route) is None:
        raise HostprepError(
            f"this needs the system's ssh, and only Ansible can reach {host}",
            "Give it Ansible's ssh connection, with a key in a file or an agent. If it has that, "
            "`hostprep doctor` tells what is wrong with its variables.",
        )
    return route


def log_in(fleet: Fleet, host: str, command: list[str]) -> int:
    """Returns ssh's exit status, which is the command's."""
    route = route_to(fleet, host)
    if route.ssh:
        argv = route.argv(*(["--", *command] if command else []), is_shared=False)
    else:
        argv = [os.environ.get("SHELL") or "/bin/sh", *(["-c", " ".join(command)] if command else [])]
    try:
        child = subprocess.Popen(argv, env=route.environment(fleet.invocation.scratch))
    except OSError as error:
        raise HostprepError(f"cannot run {argv[0]}: {error.strerror}") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
    for passed_on in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(passed_on, lambda number, _: child.send_signal(number))
    status = child.wait()
    return status if status >= 0 else 128 - status


@dataclass
class Tunnel:
    port: int  # on this machine's loopback
    session: Session | None  # None if the host is this machine

    def complaints(self) -> list[str]:
        """What ssh has said since the last call. Raises once the tunnel has closed."""
        with _as_errors():
            return self.session.news() if self.session else []


@contextmanager
def tunnel(fleet: Fleet, host: str, port: int, local_port: int | None, usual: int) -> Iterator[Tunnel]:
    """Without `local_port` it takes `usual`, or any port if that is not free."""
    route = route_to(fleet, host)
    if not route.ssh:
        yield Tunnel(port, None)
        return
    if (free := _free_port(local_port or usual) or (None if local_port else _free_port(0))) is None:
        raise InputError(f"--local-port: port {local_port} of this machine is not free", "Name another.")
    # The user's own LocalForward may have its port taken, as by a shared connection.
    options = ["-o", "ExitOnForwardFailure=no", "-L", f"{LOOPBACK}:{free}:localhost:{port}"]
    # A shared connection would keep the port open after the command. The node's program holds this one
    # open by waiting for a request, so it also closes when hostprep is killed.
    with _as_errors():
        session = Session(route, fleet.invocation.scratch, as_login=True, is_shared=False, options=options)
    with closing(session):
        with _as_errors():
            session.log_in()
        if f"cannot listen to port: {free}" in session.said or _free_port(free):
            raise HostprepError(f"ssh could not listen on port {free} of this machine", "Try again.")
        yield Tunnel(free, session)


def _free_port(port: int) -> int | None:
    try:
        with socket.create_server((LOOPBACK, port)) as server:
            return int(server.getsockname()[1])
    except OSError:
        return None


@contextmanager
def _as_errors() -> Iterator[None]:
    try:
        yield
    except SessionError as error:
        failure = error.failure
        raise (UnreachableError if failure.unreachable else HostprepError)(
            failure.message, failure.remedy
        ) from None
