"""Calls that may never return, such as NVML on a sick GPU or statvfs on a dead NFS server."""

import json
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from hostprep.errors import UnreadableError
from hostprep.node.system.machine import describe

T = TypeVar("T")
NO_ANSWER = "did not answer"  # part of the snapshot's format: it marks a mount that hangs


class HungError(UnreadableError):
    pass


def within(seconds: float, what: str, call: Callable[[], T]) -> T:
    """Run `call` in a child process, and give up on it after `seconds`. Its result must be JSON."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _answer(writer, call)
    os.close(writer)
    deadline, received = time.monotonic() + seconds, b""
    try:
        while select.select([reader], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (chunk := os.read(reader, 1 << 16)):
                break
            received += chunk
        else:
            # It is not waited for: a process stuck in the driver does not die.
            os.kill(pid, signal.SIGKILL)
            raise HungError(f"{what} {NO_ANSWER} within {seconds:g} s")
    finally:
        os.close(reader)
    _, status = os.waitpid(pid, 0)
    if status != 0:
        raise UnreadableError(f"{what} crashed (exit status {os.waitstatus_to_exitcode(status)})")
    answer = json.loads(received)
    if "error" in answer:
        raise UnreadableError(answer["error"])
    return cast(T, answer["value"])


def _answer(writer: int, call: Callable[[], Any]) -> NoReturn:
    status = 1
    try:
        # A stuck child that kept these open would keep the SSH command from ending.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        try:
            answer = {"value": call()}
        except Exception as error:
            answer = {"error": describe(error)}
        with open(writer, "w", encoding="utf-8") as stream:
            json.dump(answer, stream)
        status = 0
    finally:
        os._exit(status)
