"""Holds back what a hook does at an import, if that concerns the attempt: a standby's is yet to come."""

from __future__ import annotations

from collections.abc import Callable

_held: list[Callable[[], object]] = []
is_standing_by = False


def at_launch(action: Callable[[], object]) -> None:
    if is_standing_by:
        _held.append(action)
    else:
        action()


def stand_by() -> None:
    global is_standing_by
    is_standing_by = True


def launch() -> None:
    global is_standing_by
    is_standing_by = False
    while _held:
        _held.pop(0)()
