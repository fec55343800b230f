"""Relays a job's output with its secrets masked, and keeps the last lines."""

import codecs
import contextlib
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import IO

from hostprep.node.causes import LINES_READ

_MASK = "***"
_KEPT_LINE_LENGTH = 500
_LONGEST_LINE = 32 * 1024
_PROGRESS_BAR_SECONDS = 30
# A "\r" at the very end may be half of "\r\n".
_LINE_END = re.compile(r"(\r*\n|\r(?=[^\r\n]))")


def say(message: str) -> None:
    _write(f"hostprep: {message}\n")


def _write(text: str) -> None:
    # The job must outlive a closed terminal or pipe.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.write(text)
        sys.stdout.flush()


class Masker:
    """Masks secrets in a stream, wherever its chunks happen to be cut."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {secret for secret in secrets if secret.strip()}
        # A logger may put its prefix before each line of a key.
        values |= {line.strip() for value in values for line in value.splitlines() if len(line.strip()) >= 8}
        self._secrets = sorted(values, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._secrets)))
        self._held = ""

    def feed(self, chunk: str, *, last: bool = False) -> str:
        if not self._secrets:
            return chunk
        text = self._held + chunk
        end = len(text) if last else self._start_of_partial_secret(text)
        pieces, position = [], 0
        for match in self._pattern.finditer(text):
            if match.start() >= end:
                break
            pieces += [text[position : match.start()], _MASK]
            position = match.end()
        end = max(end, position)
        self._held = text[end:]
        return "".join(pieces) + text[position:end]

    def _start_of_partial_secret(self, text: str) -> int:
        for start in range(max(len(text) - len(self._secrets[0]), 0), len(text)):
            if any(secret.startswith(text[start:]) for secret in self._secrets):
                return start
        return len(text)


def masked(text: str, secrets: Iterable[str]) -> str:
    return Masker(secrets).feed(text, last=True)


class Relay:
    """A terminal gets the output as it comes. A log gets whole lines, and a progress bar now and then."""

    def __init__(self, source: IO[bytes], secrets: Iterable[str]) -> None:
        self._source = source
        self._masker = Masker(secrets)
        self._to_terminal = sys.stdout.isatty()
        self._lines: deque[tuple[float, str]] = deque(maxlen=LINES_READ)
        self._partial = ""
        self._next_bar = 0.0
        self.last_heard = time.monotonic()
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def finish(self) -> list[str]:
        """Wait for the rest of the output of a job that has ended, and return its last lines."""
        self._thread.join(timeout=5)
        return self.lines_since(0)

    def lines_since(self, moment: float) -> list[str]:
        return [line for heard, line in self._lines.copy() if heard >= moment]

    def _pump(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._source:
            while chunk := os.read(self._source.fileno(), 64 * 1024):
                self.last_heard = time.monotonic()
                self._relay(self._masker.feed(decoder.decode(chunk)))
        self._relay(self._masker.feed(decoder.decode(b"", final=True), last=True))
        if self._partial:
            self._relay("\n")

    def _relay(self, text: str) -> None:
        *pieces, self._partial = _LINE_END.split(re.sub("\r+", "\r", self._partial + text))
        if len(self._partial) > _LONGEST_LINE:
            pieces += [self._partial, "\n"]
            self._partial = ""
        logged = []
        for line, ending in zip(pieces[::2], pieces[1::2], strict=True):
            if ending != "\r":
                logged.append(line)
                if line.strip():
                    self._lines.append((self.last_heard, line[:_KEPT_LINE_LENGTH]))
            elif line.strip() and time.monotonic() >= self._next_bar:
                logged.append(line)
                self._next_bar = time.monotonic() + _PROGRESS_BAR_SECONDS
        _write(text if self._to_terminal else "".join(f"{line}\n" for line in logged))
