"""The user's own command, for `hostprep exec`."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypedDict

from hostprep.node.system.controller import wait_for_controller
from hostprep.protocol.requests import REFRESH_SECONDS

_NOT_FOUND, _NOT_EXECUTABLE, _SIGNALLED = 127, 126, 128  # as a shell has them
_CHUNK = 2**20
_LOOK_SECONDS = 0.1
_LAST_OUTPUT_SECONDS = 1


class Output(TypedDict):
    """Each byte is the character of that number, so that JSON carries any output whole."""

    stdout: str
    stderr: str
    status: int | None  # once it has ended


def run_to_end(argv: list[str]) -> Output:
    parts = list(run(argv, is_followed=False))
    stdout, stderr = "".join(part["stdout"] for part in parts), "".join(part["stderr"] for part in parts)
    return Output(stdout=stdout, stderr=stderr, status=parts[-1]["status"])


def run(argv: list[str], is_followed: bool) -> Iterator[Output]:
    """A command that is followed is ended when the controller goes."""
    try:
        child = subprocess.Popen(
            # Whatever this node's locale is, it gets the bytes that were typed.
            [word.encode("utf-8", "surrogateescape") for word in argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        said = f"{argv[0]}: {'command not found' if is_missing else error.strerror}\n"
        if is_missing and " " in argv[0]:
            said += "No shell reads the command. For one, use: sh -c '...'\n"
        stderr = said.encode("utf-8", "surrogateescape").decode("latin-1")
        yield Output(stdout="", stderr=stderr, status=_NOT_FOUND if is_missing else _NOT_EXECUTABLE)
        return
    try:
        yield from _output_of(child, is_followed)
    finally:
        if child.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGTERM)
            _discard_output(child)


def _discard_output(child: "subprocess.Popen[bytes]") -> None:
    """A command that prints as it cleans up would die of a closed pipe."""
    still_open = [pipe.fileno() for pipe in (child.stdout, child.stderr) if pipe]
    while still_open:
        for pipe in select.select(still_open, [], [])[0]:
            if not os.read(pipe, _CHUNK):
                still_open.remove(pipe)


def _output_of(child: "subprocess.Popen[bytes]", is_followed: bool) -> Iterator[Output]:
    assert child.stdout is not None
    assert child.stderr is not None
    pipes = stdout, stderr = child.stdout.fileno(), child.stderr.fileno()
    still_open, told, ended = set(pipes), time.monotonic(), None
    while True:
        if child.poll() is not None:
            ended = ended or time.monotonic()
        # What it has left running in the background may keep the pipes open.
        is_last = ended is not None and (not still_open or time.monotonic() - ended > _LAST_OUTPUT_SECONDS)
        seconds = 0 if is_last else _LOOK_SECONDS if still_open else _LOOK_SECONDS / 10
        if is_followed:
            ready = wait_for_controller(seconds, still_open)
        else:
            ready = select.select(still_open, [], [], seconds)[0]
        if ready is None:
            return
        read = {pipe: os.read(pipe, _CHUNK).decode("latin-1") for pipe in ready}
        still_open -= {pipe for pipe, text in read.items() if not text}
        if is_last or any(read.values()) or time.monotonic() - told > REFRESH_SECONDS:
            code = child.returncode if is_last else None
            status = code if code is None or code >= 0 else _SIGNALLED - code
            yield Output(stdout=read.get(stdout, ""), stderr=read.get(stderr, ""), status=status)
            told = time.monotonic()
        if is_last:
            return
