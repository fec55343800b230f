"""Exit statuses."""

from collections.abc import Collection
from enum import IntEnum
from typing import NoReturn

import typer


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PENDING = 3
    UNREACHABLE = 4


def leave(statuses: Collection[str]) -> NoReturn:
    """4 is for "unreachable and nothing else wrong", so it comes last."""
    ranked = {"failed": Exit.FAILED, "pending": Exit.PENDING, "unreachable": Exit.UNREACHABLE}
    raise typer.Exit(next((code for status, code in ranked.items() if status in statuses), Exit.DONE))
