"""`top`."""

import socket
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import out
from hostprep.protocol.requests import HostRequest

if TYPE_CHECKING:
    from hostprep.fleet.failures import HostFailure
    from hostprep.fleet.transport.base import Transport


@on_hosts
def top(
    hosts: Hosts,
    once: Annotated[bool, typer.Option("--once", help="Print one look, as it does into a pipe.")] = False,
    as_json: Json = False,
) -> None:
    """Watch the GPUs and the jobs, here or on an inventory. Here it needs neither root nor Ansible."""
    from hostprep.cli import top_screen
    from hostprep.fleet.transport.local import LocalTransport

    request = HostRequest(action="top", arguments={})
    is_live = out.is_terminal and not (once or as_json or out.is_dumb_terminal)

    def show(transport: "Transport", names: list[str]) -> "dict[str, HostFailure]":
        requests = dict.fromkeys(names, request)
        if is_live:
            return top_screen.watch(names, transport.stream(requests))
        top_screen.print_once(names, outcome := transport.run(requests), as_json)
        return outcome.failures

    if hosts.inventory or hosts.local or hosts.limit:
        with hosts.reach("top", hosts.settings()) as fleet:
            failures = fleet.failures = show(fleet.transport, fleet.selected)
    else:
        failures = show(LocalTransport(), [socket.gethostname()])
    leave([failure.status for failure in failures.values()])
