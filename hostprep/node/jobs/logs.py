"""A job's output, from the journal."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from typing import TypedDict

from hostprep.errors import HostprepError
from hostprep.node.jobs.status import is_installed, require_readable
from hostprep.node.system.controller import wait_for_controller
from hostprep.node.system.machine import ENVIRONMENT, Machine
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.requests import REFRESH_SECONDS

_CHUNK = 2**20
_NO_JOURNAL_FOR_USER = HostprepError(
    "the journal shows this user nothing of the job",
    "A user's own journal needs /var/log/journal and a user id of 1000 or more. Otherwise log in with sudo, "
    "or have the user added to the group systemd-journal.",
)


class Log(TypedDict):
    lines: list[str]
    cursor: str | None


def _command(name: str, lines: int, cursor: str | None) -> list[str]:
    since = f"--after-cursor={cursor}" if cursor else f"--lines={lines}"
    return ["journalctl", "--quiet", "--all", f"--unit={JobPaths(name).unit}", since]


def log(machine: Machine, name: str, lines: int, cursor: str | None) -> Log:
    command = [*_command(name, lines, cursor), "--output=cat", "--show-cursor"]
    try:
        said = machine.output(*command, timeout=120).splitlines()
    except HostprepError as error:
        raise _NO_JOURNAL_FOR_USER if "insufficient permissions" in error.message else error from None
    if said and said[-1].startswith("-- cursor: "):
        cursor = said.pop().removeprefix("-- cursor: ")
    # Every job that has started has logged that.
    if not (said or cursor) and os.geteuid() != 0:
        raise _NO_JOURNAL_FOR_USER
    return Log(lines=said, cursor=cursor)


def followed(machine: Machine, name: str, lines: int, cursor: str | None) -> Iterator[dict[str, Log]]:
    """By the job's name, as long as it is installed."""
    if is_installed(machine, name):
        require_readable(machine, name)
        # journalctl follows only this boot's entries, unless it is given a cursor.
        yield {name: (first := log(machine, name, lines, cursor))}
        command = [*_command(name, lines, first["cursor"]), "--follow", "--output=json"]
        command += ["--output-fields=MESSAGE", *(["--no-tail", "--boot=all"] if first["cursor"] else [])]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=ENVIRONMENT
        ) as journal:
            assert journal.stdout is not None
            try:
                for entries in _entries(journal.stdout.fileno(), first["cursor"]):
                    if not (entries["lines"] or is_installed(machine, name)):
                        break
                    yield {name: entries}
            finally:
                journal.terminate()
    yield {}


def _entries(pipe: int, cursor: str | None) -> Iterator[Log]:
    rest, told = b"", time.monotonic()
    while (ready := wait_for_controller(REFRESH_SECONDS, [pipe])) is not None:
        chunk = os.read(pipe, _CHUNK) if ready else b""
        if ready and not chunk:
            raise HostprepError("journalctl has ended")
        *whole, rest = (rest + chunk).split(b"\n")
        lines = []
        for entry in map(json.loads, whole):
            cursor, message = entry["__CURSOR"], entry.get("MESSAGE") or ""
            # What is not plain text comes as a list of bytes.
            text = message if isinstance(message, str) else bytes(message).decode(errors="replace")
            lines += text.splitlines() or [""]
        if lines or time.monotonic() - told >= REFRESH_SECONDS:
            yield Log(lines=lines, cursor=cursor)
            told = time.monotonic()
