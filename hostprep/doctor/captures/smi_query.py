"""`nvidia-smi -q`, as text or XML, taken apart into each GPU's fields."""

import re
from contextlib import suppress
from typing import cast
from xml.etree import ElementTree

from hostprep.doctor.captures.parsed import Parsed
from hostprep.doctor.captures.smi_fields import Fields, card_of, complaints_of
from hostprep.node.probe.gpu_health import GpuHealth, gpu_health
from hostprep.wording import counted

_HEADING = re.compile(r"GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d)")
_ATTACHED = re.compile(r"(?:Attached GPUs\s*: |<attached_gpus>)(\d{1,4})\b")
_DEEPEST = 8


def read_text(text: str) -> Parsed | None:
    gpus: list[tuple[str, Fields]] = []
    fields: Fields | None = None
    parents: list[tuple[int, str]] = []
    margin = 0
    for line in filter(str.strip, text.expandtabs(4).splitlines()):
        indent = len(line) - len(line.lstrip())
        if heading := _HEADING.fullmatch(line.strip()):
            # With --loop, or from several hosts, an address comes again. Each time counts.
            gpus.append((heading[1], fields := {}))
            parents, margin = [], indent
        elif indent <= margin:
            fields = None
        elif fields is not None:
            name, _, value = line.partition(" :")
            parents = [parent for parent in parents if parent[0] < indent][:_DEEPEST]
            parents.append((indent, name.strip().lower().replace(" ", "_")))
            fields["/".join(name for _, name in parents)] = value.strip()
    if not any(told for _, told in gpus) and "NVSMI LOG" not in text:
        return None
    last = gpus[-1][1] if gpus else {}
    # With --display only some parts are printed, and none of them has the name.
    is_cut = not last or ("product_name" in last and "processes" not in last)
    return _reading("nvidia-smi -q", text, gpus, is_cut)


def read_xml(text: str) -> Parsed | None:
    # From the root element on, so that no entity is ever declared.
    if (start := text.find("<nvidia_smi_log")) < 0:
        return None
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(["start", "end"])
    gpus: list[tuple[str, Fields]] = []
    path: list[str] = []
    fields: Fields = {}
    is_cut = True
    with suppress(ElementTree.ParseError, ValueError):
        parser.feed(text[start:])
        for event, element in cast(list[tuple[str, ElementTree.Element]], parser.read_events()):
            if event == "start":
                path.append(element.tag)
                if len(path) == 2 and element.tag == "gpu":
                    gpus.append((element.get("id", f"#{len(gpus)}"), fields := {}))
                continue
            if 2 < len(path) < _DEEPEST and path[1] == "gpu":
                fields["/".join(path[2:])] = (element.text or "").strip()
            path.pop()
            is_cut = bool(path)
    return _reading("nvidia-smi -q -x", text, gpus, is_cut)


def _reading(kind: str, text: str, gpus: list[tuple[str, Fields]], is_cut: bool) -> Parsed:
    indexes = {address: index for index, address in enumerate(dict(gpus))}
    cards = [card_of(indexes[address], address, fields) for address, fields in gpus]
    complaints = [told for address, fields in gpus for told in complaints_of(indexes[address], fields)]
    gaps = ["only its first document was read"] if text.count("<nvidia_smi_log") > 1 else []
    if (attached := _ATTACHED.search(text)) and int(attached[1]) > len(cards):
        gaps.append(f"it holds {len(cards)} of the {counted(int(attached[1]), 'GPU')}")
    health = GpuHealth(cards=cards, complaints=complaints)
    return Parsed(kind, {gpu_health.name: health} if cards else {}, is_cut, gaps)
