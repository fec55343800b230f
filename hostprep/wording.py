"""Numbers and lists as people read them."""

import re
from collections.abc import Sequence


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def count_text(count: float) -> str:
    for unit in ("", "K", "M", "B"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def duration_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{round(seconds)} s"
    if minutes < 60:
        return f"{minutes} min"
    hours = round(minutes / 60)
    return f"{minutes // 60} h {minutes % 60} min" if hours < 24 else f"{hours // 24} d {hours % 24} h"


def host_ranges(names: Sequence[str]) -> str:
    """Every name, briefly: node[1-3,7], login."""
    runs: dict[tuple[str, str], list[list[str]]] = {}
    for name in names:
        found = re.fullmatch(r"(.*?)([0-9]*)([^0-9]*)", name, re.DOTALL)
        assert found is not None
        own, number = runs.setdefault((found[1], found[3] if found[2] else f"\0{name}"), []), found[2]
        if number and own and number == str(int(last := own[-1][-1]) + 1).zfill(len(last)):
            own[-1].append(number)
        else:
            own.append([number])
    told = []
    for (before, after), own in runs.items():
        numbers = ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in own)
        is_one = len(own) == len(own[0]) == 1
        told.append(after[1:] if not own[0][0] else f"{before}{numbers if is_one else f'[{numbers}]'}{after}")
    return ", ".join(told)
