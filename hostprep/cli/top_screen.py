"""The terminal of `top`: keeping it current, and its keys."""

import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress

from rich.live import Live
from rich.text import Text

from hostprep.cli.host_reports import failure_json, print_failures
from hostprep.cli.terminal import err, out, print_json, styled
from hostprep.cli.top_lines import Layout, NodeView, lines_of
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.transport.base import Outcome

_REDRAW_SECONDS = 1
_KEY = re.compile(r"\x1b[\[O]\d*[A-Z~]|.", re.DOTALL)
_LINES = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
_PAGES = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}


def print_once(names: list[str], outcome: Outcome, as_json: bool) -> None:
    if as_json:
        nothing: dict[str, list[object]] = {"gpus": [], "jobs": [], "problems": []}
        print_json(
            hosts=[
                {
                    "name": name,
                    **outcome.replies.get(name, nothing),
                    "error": failure_json(outcome.failures.get(name)),
                }
                for name in names
            ]
        )
        return
    nodes = [NodeView(name, outcome.replies.get(name), outcome.failures.get(name)) for name in names]
    lines = lines_of(nodes, "gpus", out.width, out.encoding)
    if out.is_terminal and len(lines) >= out.height:
        lines = lines_of(nodes, "nodes", out.width, out.encoding)
    out.print(Text("\n").join(lines), soft_wrap=True)
    print_failures(outcome.failures, err)


def watch(names: list[str], outcomes: Generator[Outcome, None, None]) -> dict[str, HostFailure]:
    """Until the user leaves. Returns the failures if no host can be asked any more."""
    screen = _Screen(names)
    live = Live(console=out, screen=True, auto_refresh=False, vertical_overflow="crop")
    with suppress(KeyboardInterrupt), closing(outcomes), _keys() as typed:
        with live:
            for outcome in outcomes:
                screen.hear(outcome)
                if "q" in (keys := typed()):
                    return {}
                for key in keys:
                    screen.press(key)
                if keys or time.monotonic() - screen.drawn >= _REDRAW_SECONDS:
                    live.update(screen.text(), refresh=True)
        failures = {node.name: node.failure for node in screen.nodes.values() if node.failure}
        print_failures(failures, err)
        return failures
    return {}


class _Screen:
    def __init__(self, names: list[str]) -> None:
        self.nodes = {name: NodeView(name) for name in names}
        self.drawn = 0.0
        self._heard: dict[str, float] = {}
        self._chosen: Layout | None = None
        self._shown: Layout = "gpus"
        self._first_line = 0

    def hear(self, outcome: Outcome) -> None:
        for host, sample in outcome.replies.items():
            self.nodes[host], self._heard[host] = NodeView(host, sample), time.monotonic()
        for host, failure in outcome.failures.items():
            self.nodes[host].failure = failure

    def press(self, key: str) -> None:
        if key == "d":
            self._chosen = None if self._chosen else "nodes" if self._shown == "gpus" else "gpus"
            self._first_line = 0
        self._first_line += _LINES.get(key, 0) + _PAGES.get(key, 0) * (out.height - 2)

    def text(self) -> Text:
        self.drawn, room = time.monotonic(), max(out.height - 2, 1)
        for host, heard in self._heard.items():
            self.nodes[host].silence = self.drawn - heard
        layouts: list[Layout] = [self._chosen] if self._chosen else ["gpus", "nodes", "groups"]
        for self._shown in layouts:
            title, *lines = lines_of(list(self.nodes.values()), self._shown, out.width, out.encoding)
            if len(lines) <= room:
                break
        self._first_line = first = max(min(self._first_line, len(lines) - room), 0)
        page = lines[first : first + room]
        keys = f"q quit  d {'each node' if self._shown == 'gpus' else 'each GPU'}"
        if len(lines) > room:
            keys += f"  j k space b scroll  lines {first + 1}-{first + len(page)} of {len(lines)}"
        footer = styled((f"{time.strftime('%H:%M:%S')}  {keys}"[: out.width], "dim"))
        return Text("\n", no_wrap=True).join([title, *page, *[Text()] * (room - len(page)), footer])


@contextmanager
def _keys() -> Iterator[Callable[[], list[str]]]:
    """Gives those that were typed since it was last asked."""
    if sys.stdin is None or not sys.stdin.isatty():
        yield list
        return

    def typed() -> list[str]:
        is_ready = select.select([sys.stdin], [], [], 0)[0]
        return (
            _KEY.findall(os.read(sys.stdin.fileno(), 1024).decode(errors="replace") or "q")
            if is_ready
            else []
        )

    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield typed
    finally:
        with suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
