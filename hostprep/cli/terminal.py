"""Printing. Whatever a file or a host supplies is printed as text, never as markup or escape codes."""

import itertools
import json
import re
import sys

from rich.console import Console
from rich.text import Text

JSON_VERSION = 1

# Lines are broken only for a terminal; in a pipe they stay whole, for grep.
out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)

Piece = str | tuple[str, str]  # text, or text and its style


def printable(text: str) -> str:
    plain = re.sub(r"\x1b\[[\d;]*m", "", text.replace("\r\n", "\n"))  # colours, which many logs have
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", plain)


def styled(*pieces: Piece) -> Text:
    pairs = [(piece, "") if isinstance(piece, str) else piece for piece in pieces]
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def say(*pieces: Piece, indent: int = 0, to: Console = out, wrap: bool = True, hang: int = 0) -> None:
    """`hang` indents the lines after the first further."""
    text = styled(*pieces)
    lines = (
        text.wrap(to, max(20, to.width - indent - hang))
        if wrap and to.is_terminal
        else text.split(allow_blank=True)
    )
    for number, line in enumerate(lines):
        line.rstrip()
        to.print(Text(" " * (indent + hang if number else indent) if line else "") + line, soft_wrap=True)


def print_error(message: str, remedy: str = "") -> None:
    say(("error: ", "bold red"), message, to=err)
    if remedy:
        say(remedy, indent=7, to=err)


def print_json(**fields: object) -> None:
    # In parts: for a large fleet, the whole text's pieces would take more memory than the plans do.
    pieces = json.JSONEncoder(indent=2).iterencode({"version": JSON_VERSION, **fields})
    while part := "".join(itertools.islice(pieces, 10_000)):
        sys.stdout.write(part)
    print(flush=True)


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirmed(question: str) -> bool:
    """Only a terminal is asked; elsewhere the command goes ahead, as ansible-playbook does."""
    if not is_interactive():
        return True
    try:
        return err.input(Text(f"{question} [y/N] ")).strip().lower() in ("y", "yes")
    except EOFError:
        return False
