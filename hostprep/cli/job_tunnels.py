"""`job forward` and `job tensorboard`."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.job import Name
from hostprep.cli.options import Hosts, on_hosts
from hostprep.cli.terminal import err, say
from hostprep.errors import HostprepError
from hostprep.protocol.requests import JobRequest

if TYPE_CHECKING:
    from hostprep.fleet.fleet import Fleet
    from hostprep.fleet.logins import Tunnel

LocalPort = Annotated[
    int | None,
    typer.Option(
        min=1, max=65535, metavar="PORT", help="The port here. Default: the usual one, or a free one."
    ),
]

_TENSORBOARDS_PORT = 6006


@on_hosts
def forward(
    hosts: Hosts,
    name: Name,
    port: Annotated[
        int, typer.Argument(min=1, max=65535, metavar="PORT", help="On the job's node.", show_default=False)
    ],
    local_port: LocalPort = None,
) -> None:
    """Open a tunnel from this machine's loopback to a port of the job's first node, until Ctrl-C."""
    from hostprep.fleet.logins import tunnel

    with hosts.reach("job forward", hosts.settings()) as fleet:
        host = _first_node(fleet, name)
        with tunnel(fleet, host, port, local_port, port) as opened:
            _announce(f"Port {port} of {host}", opened)
            while opened.session:
                _pass_on_complaints(opened, f"nothing listens on port {port} of {host}")


@on_hosts
def tensorboard(hosts: Hosts, name: Name, local_port: LocalPort = None) -> None:
    """Run TensorBoard from the job's environment on its first node, with a tunnel to it, until Ctrl-C."""
    from hostprep.cli.host_reports import print_failures
    from hostprep.fleet.logins import route_to, tunnel

    with hosts.reach("job tensorboard", hosts.settings()) as fleet, ExitStack() as stack:
        host, opened = _first_node(fleet, name), None
        request = JobRequest(action="tensorboard", job=name)
        if route_to(fleet, host).root_command is None:
            raise HostprepError(f"this needs sudo, and Ansible becomes root on {host} in another way")
        for outcome in stack.enter_context(closing(fleet.transport.stream({host: request}))):
            if opened:
                _pass_on_complaints(opened, "TensorBoard does not answer")
            elif port := outcome.replies.get(host, {}).get("port"):
                opened = stack.enter_context(tunnel(fleet, host, port, local_port, _TENSORBOARDS_PORT))
                _announce(f"TensorBoard for {name} on {host}", opened)
            fleet.note(outcome)
        print_failures(fleet.failures, err)
    leave([failure.status for failure in fleet.failures.values()])


def _first_node(fleet: "Fleet", name: str) -> str:
    """Within --limit, which is how another of its nodes is chosen."""
    from hostprep.cli.host_reports import print_failures
    from hostprep.jobs import control

    found = {host: installed[name] for host, installed in control.of_nodes(fleet, name).items()}
    first = min(found, key=lambda host: found[host]["rank"] or 0, default=None)
    if first is None or fleet.failures.keys() & found[first]["hosts"][: found[first]["rank"] or 0]:
        print_failures(fleet.failures, err)
        leave([failure.status for failure in fleet.failures.values()])
    fleet.failures.clear()
    return first


def _announce(what: str, opened: "Tunnel") -> None:
    from hostprep.fleet.logins import LOOPBACK

    say(f"{what} is at ", (f"http://{LOOPBACK}:{opened.port}/", "bold"), wrap=False)


def _pass_on_complaints(opened: "Tunnel", if_refused: str) -> None:
    for line in dict.fromkeys(opened.complaints()):
        if "administratively prohibited" in line:
            raise HostprepError(
                "the node's sshd allows no tunnels", "Set AllowTcpForwarding to yes or local there."
            )
        if "open failed" in line:
            say((if_refused, "yellow"), to=err)
