"""A real terminal at the lab's controller: tmux, on a socket of its own."""

import shlex
from contextlib import contextmanager

from tests.lab import wait_until


class Terminal:
    def __init__(self, operator):
        self._operator = operator

    def tmux(self, *arguments):
        operator = self._operator
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", operator.lab.folder / "tmux", *arguments]
        env = operator.env | {"LC_ALL": "C.UTF-8"}
        return operator.lab.run(argv, cwd=operator.folder, env=env, check=True).stdout

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options)

    def wait_for(self, condition, what, timeout=60):
        try:
            return wait_until(lambda: condition(screen := self.screen()) and screen, timeout, what)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.screen()}") from None


@contextmanager
def in_terminal(operator, command, columns=80, rows=24):
    terminal = Terminal(operator)
    line = f"{shlex.quote(str(operator.program))} {command} -i hosts.ini; echo ended with $?; exec cat"
    terminal.tmux("new-session", "-d", "-x", str(columns), "-y", str(rows), "sh", "-c", line)
    try:
        yield terminal
    finally:
        terminal.tmux("kill-server")
