"""`ssh` and `exec`."""

import sys
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import err, out, print_json, printable, say
from hostprep.errors import InputError
from hostprep.protocol.requests import ExecRequest
from hostprep.wording import host_ranges

if TYPE_CHECKING:
    from hostprep.fleet.fleet import Fleet


@on_hosts
def ssh(
    hosts: Hosts,
    host: Annotated[
        str, typer.Argument(metavar="HOST", help="Its name in the inventory.", show_default=False)
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="For the host's shell, as with ssh.", show_default=False
        ),
    ] = None,
) -> None:
    """Log in to a host with the inventory's user, port, key and jump host."""
    from hostprep.fleet.logins import log_in

    if hosts.become:
        raise InputError("ssh takes no -b", "Run `sudo -i` there, or use `hostprep exec -b`.")
    with hosts.reach("ssh", hosts.settings()) as fleet:
        status = log_in(fleet, host, command or [])
    raise typer.Exit(status)


@dataclass
class _Result:
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    status: int | None = None

    @property
    def texts(self) -> tuple[str, str]:
        return self.stdout.decode(errors="replace"), self.stderr.decode(errors="replace")


@on_hosts
def exec_(
    hosts: Hosts,
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.", show_default=False),
    ],
    as_json: Json = False,
) -> None:
    """Run a command on all hosts at once, as the login's user or with -b as root. No shell reads it."""
    from hostprep.cli.host_reports import failure_json, print_failures

    with hosts.reach("exec", hosts.settings()) as fleet:
        results = {host: _Result() for host in fleet.selected}
        passes_through = len(results) == 1 and not as_json
        try:
            _run(
                fleet,
                ExecRequest(action="exec", argv=command, as_login=not hosts.become),
                results,
                passes_through,
            )
        finally:  # after Ctrl-C too
            if as_json:
                print_json(
                    hosts=[
                        {"name": host, "status": result.status}
                        | dict(zip(("stdout", "stderr"), result.texts, strict=True))
                        | {"error": failure_json(fleet.failures.get(host))}
                        for host, result in results.items()
                    ]
                )
            else:
                _print_folded(results, fleet, passes_through)
                print_failures(fleet.failures, err)
    failed = ["failed" for result in results.values() if result.status]
    leave(failed + [failure.status for failure in fleet.failures.values()])


def _run(fleet: "Fleet", request: ExecRequest, results: dict[str, _Result], passes_through: bool) -> None:
    with closing(fleet.transport.stream(dict.fromkeys(results, request))) as outcomes:
        for outcome in outcomes:
            for host, reply in fleet.note(outcome).replies.items():
                result = results[host]
                result.status = reply["status"]
                for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                    data = reply[name].encode("latin-1")
                    if passes_through:
                        stream.buffer.write(data)
                        stream.flush()
                    else:
                        getattr(result, name).extend(data)


def _print_folded(results: dict[str, _Result], fleet: "Fleet", has_passed_through: bool) -> None:
    alike: dict[tuple[int | None, bytes, bytes], list[str]] = {}
    for host, result in results.items():
        if host not in fleet.failures or result.stdout or result.stderr:
            alike.setdefault((result.status, bytes(result.stdout), bytes(result.stderr)), []).append(host)
    # The largest group first, so that the odd ones are the last thing on the screen.
    for (status, *_), names in sorted(alike.items(), key=lambda item: -len(item[1])):
        ending = "did not end" if status is None else f"exit status {status}" if status else ""
        if has_passed_through and not ending:
            continue
        heading = host_ranges(names) + (f" ({len(names)} hosts)" if len(names) > 1 else "")
        say(
            (heading, "bold"), ": " if ending else ":", (ending, "red"), to=err if has_passed_through else out
        )
        for text, stream in zip(results[names[0]].texts, (sys.stdout, sys.stderr), strict=True):
            if text:
                print(printable(text).removesuffix("\n"), file=stream, flush=True)
