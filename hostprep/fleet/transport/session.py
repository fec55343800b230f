"""One run of the node's program over the system's ssh: logging in, becoming root, asking, and the replies."""

import json
import os
import re
import select
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from hostprep.bundle import node_digest, node_loader, node_program
from hostprep.fleet.failures import HostFailure, explain
from hostprep.fleet.route import Route
from hostprep.node.loader import NEEDS_PROGRAM
from hostprep.protocol.requests import REPLY_MARK

_READY = b"hostprep-ready"
_WRONG_PASSWORD = re.compile(r"Sorry, try again|Authentication failed, try again")
_SSH_FAILED = 255
_CHUNK = 2**20
_MOST_SAID = 2**14
# Beyond the connection's own timeout, for the login and sudo.
_LOGIN_SECONDS = 10
_LOOK_SECONDS = 0.2
_packing = threading.Lock()


class SessionError(Exception):
    def __init__(self, failure: HostFailure, said: str = "") -> None:
        self.failure, self.said = failure, said


class Session:
    def __init__(
        self, route: Route, scratch: Path, as_login: bool, is_shared: bool = True, options: Sequence[str] = ()
    ) -> None:
        command = route.login_command if as_login else route.root_command
        assert command is not None
        self._route, self._as_login = route, as_login
        argv = route.argv(command, is_shared=is_shared, options=["-T", *options])  # whatever RequestTTY says
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=route.environment(scratch),
                cwd=None if route.ssh else "/",
                start_new_session=True,  # as under Ansible, nothing may ask a question on the terminal
            )
        except OSError as error:
            failure = HostFailure(f"cannot run {argv[0]}: {error.strerror}", "Install OpenSSH's client.")
            raise SessionError(failure) from None
        assert self._process.stdin and self._process.stdout and self._process.stderr  # noqa: PT018
        self.stdin: IO[bytes] = self._process.stdin
        self._stdout, self._stderr = self._process.stdout.fileno(), self._process.stderr.fileno()
        self._open = [self._stdout, self._stderr]
        self._unread, self._said, self._printed = bytearray(), "", ""
        self.asked = 0.0  # when, by the wall clock

    def log_in(self) -> None:
        route, deadline = self._route, time.monotonic() + self._route.timeout + _LOGIN_SECONDS
        password, has_typed = None if self._as_login else route.sudo_password, False
        while _READY + b"\n" not in self._unread.replace(b"\r", b""):
            if password and route.sudo_prompt in self._said:
                self._said = self._said.replace(route.sudo_prompt, "", 1)
                if has_typed:
                    raise self._error("Incorrect sudo password")
                self._write(password.encode("utf-8", "surrogateescape") + b"\n")
                has_typed = True
            if has_typed and _WRONG_PASSWORD.search(self._said):
                raise self._error("Incorrect sudo password")
            if time.monotonic() > deadline:
                waited = route.timeout + _LOGIN_SECONDS
                raise self._error(f"the login did not go through within {waited} s", is_unreachable=True)
            self._receive()
        del self._unread[: self._unread.index(_READY) + len(_READY)]

    def ask(self, request: Mapping[str, object], follows: bool = False) -> None:
        header = {"loader": node_loader(), "digest": node_digest(), "request": request, "follows": follows}
        self.asked = time.time()
        self._write(json.dumps(header).encode() + b"\n")

    def reply(self, patience: float | None = None) -> Any:
        """Raises SessionError for the node's error, and after `patience` seconds without a byte."""
        while True:
            line = self._line(patience).decode(errors="replace").rstrip()
            if line == NEEDS_PROGRAM:
                with _packing:
                    program = node_program()
                self._write(b"%d\n%s" % (len(program), program))
            elif line.startswith(REPLY_MARK):
                reply = json.loads(line.removeprefix(REPLY_MARK))
                if "error" in reply:
                    said = {
                        "event": "failed",
                        "task": "",
                        "message": reply["error"],
                        "remedy": reply["remedy"],
                    }
                    raise SessionError(explain(said), reply["error"])
                return reply["result"]
            else:
                self._printed = f"{self._printed}{line}\n"[-_MOST_SAID:]

    def read(self) -> bytes:
        """What follows the last reply. Empty at the end of a session that has ended well."""
        while not self._unread and self._stdout in self._open:
            self._receive(may_end=True)
        if not self._unread and self._process.wait() == _SSH_FAILED:
            self._receive()
        data, self._unread = bytes(self._unread), bytearray()
        return data

    def news(self) -> list[str]:
        """The new lines on stderr, after a moment's wait for them. Raises once the session has ended."""
        self._receive()
        if self._stdout not in self._open:
            return []
        *lines, self._said = self._said.split("\n")
        return lines

    def interrupt(self) -> None:
        """From any thread. The node's program sees its input end."""
        with suppress(OSError):  # sudo's process is root's
            self._process.terminate()

    def close(self) -> None:
        with suppress(OSError):
            self.stdin.close()
        self.interrupt()
        for pipe in filter(None, (self._process.stdout, self._process.stderr)):
            pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_LOGIN_SECONDS)

    @property
    def status(self) -> int:
        return self._process.wait()

    @property
    def said(self) -> str:
        return self._said

    def _write(self, data: bytes) -> None:
        with suppress(BrokenPipeError):  # the next read tells why
            self.stdin.write(data)
            self.stdin.flush()

    def _line(self, patience: float | None) -> bytes:
        searched, heard = 0, time.monotonic()
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            self._receive()
            if len(self._unread) > searched:
                heard = time.monotonic()
            elif patience and time.monotonic() - heard > patience:
                silence = f"it has stopped answering, for {patience:g} s"
                raise SessionError(HostFailure(silence, "Check the machine and the link.", unreachable=True))
        line = bytes(self._unread[:end])
        del self._unread[: end + 1]
        return line

    def _receive(self, may_end: bool = False) -> None:
        """Whatever comes within a moment. A shared connection's master may keep stderr open for minutes."""
        if self._stdout not in self._open:
            self._process.wait()
            while self._stderr in self._open and self._read_ready(0):
                pass
            if not may_end:
                raise self._error("", self._process.returncode == _SSH_FAILED and bool(self._route.ssh))
        self._read_ready(_LOOK_SECONDS)

    def _read_ready(self, seconds: float) -> bool:
        waiting = select.poll()  # select takes no descriptor above 1023
        for pipe in self._open:
            waiting.register(pipe, select.POLLIN)
        ready = waiting.poll(1000 * seconds)
        for pipe, _ in ready:
            if not (chunk := os.read(pipe, _CHUNK)):
                self._open.remove(pipe)
            elif pipe == self._stdout:
                self._unread += chunk
            else:
                self._said = (self._said + chunk.decode(errors="replace"))[-_MOST_SAID:]
        return bool(ready)

    def _error(self, problem: str, is_unreachable: bool = False) -> SessionError:
        printed = self._printed + self._unread[-_MOST_SAID:].decode(errors="replace")
        said = "\n".join(filter(None, (part.strip() for part in (printed, self._said, problem))))
        if is_unreachable and not problem:
            said = f"Failed to connect to the host via ssh: {self._said.strip() or 'the connection was lost'}"
        said = said or f"hostprep's program ended with status {self._process.returncode} and no reply"
        event = "unreachable" if is_unreachable else "failed"
        return SessionError(explain({"event": event, "task": "", "message": said, "remedy": ""}), said)
