"""`rocm-smi --showallinfo --json`, or any part of it."""

import json
import re
from contextlib import suppress
from typing import Any

from hostprep.doctor.captures.parsed import Parsed
from hostprep.node.probe.amd_health import amd_health
from hostprep.node.probe.gpu_health import Card

_CARD = re.compile(r'"card(\d{1,4})"\s*:\s*(?=\{)')
_SENSOR = re.compile(r"temperature \(sensor (.+)\) \(c\)")
_NUMBER = re.compile(r"\d{1,20}(\.\d+)?")


def read(text: str) -> Parsed | None:
    """Card by card, so that neither a warning before the JSON nor a missing end costs the rest."""
    starts, cards = list(_CARD.finditer(text))[:256], []
    for start in starts:
        with suppress(ValueError, RecursionError):
            cards.append(_card(int(start[1]), json.JSONDecoder().raw_decode(text, start.end())[0]))
    if not starts:
        return None
    is_cut = len(cards) < len(starts) or text.count("{") > text.count("}")
    return Parsed("rocm-smi", {amd_health.name: cards} if cards else {}, is_cut)


def _card(index: int, printed: dict[str, Any]) -> Card:
    told = {name.lower(): str(value) for name, value in printed.items()}
    numbers = {name: float(value) for name, value in told.items() if _NUMBER.fullmatch(value)}
    sensors = {found[1]: [now, None] for name, now in numbers.items() if (found := _SENSOR.fullmatch(name))}
    values: dict[str, Any] = {"temperatures": sensors} if sensors else {}
    if (replays := numbers.get("pcie replay count")) is not None:
        width = re.search(r"\bx(\d{1,2})\b", told.get("pcie clock level", ""))
        values["links"] = {"width": int(width[1]) if width else None, "replays": int(replays)}
    name = told.get("card series", "")
    return Card(index=index, name=name, address=told.get("pci bus"), values=values, errors={})
