"""`nvidia-smi -q`, as text or XML, taken apart into each GPU's fields."""

import re
from contextlib import suppress
from typing import cast
from xml.etree import ElementTree

from hostprep.captures.reading import Reading
from hostprep.captures.smi_fields import Fields, card_of, complaints_of
from hostprep.node.probe.gpu_health import GpuHealth, gpu_health
from hostprep.node.wording import counted

_HEADING = re.compile(r"GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d)")
_ATTACHED = re.compile(r"(?:Attached GPUs\s*: |<attached_gpus>)(\d{1,4})\b")
_DEEPEST = 8


def read_text(text: str) -> Reading | None:
    gpus: dict[str, Fields] = {}
    fields: Fields | None = None
    parents: list[tuple[int, str]] = []
    margin = 0
    for line in filter(str.strip, text.expandtabs(4).splitlines()):
        indent = len(line) - len(line.lstrip())
        if heading := _HEADING.fullmatch(line.strip()):
            # With --loop, each GPU comes many times, and the last counts.
            fields = gpus[heading[1]] = {}
            parents, margin = [], indent
        elif indent <= margin:
            fields = None
        elif fields is not None:
            name, _, value = line.partition(" :")
            parents = [parent for parent in parents if parent[0] < indent][:_DEEPEST]
            parents.append((indent, name.strip().lower().replace(" ", "_")))
            fields["/".join(name for _, name in parents)] = value.strip()
    if not any(gpus.values()) and "NVSMI LOG" not in text:
        return None
    last = next(reversed(gpus.values()), {})
    # With --display only some parts are printed, and none of them has the name.
    is_cut = not last or ("product_name" in last and "processes" not in last)
    return _reading("nvidia-smi -q", text, gpus, is_cut)


def read_xml(text: str) -> Reading | None:
    # From the root element on, so that no entity is ever declared.
    if (start := text.find("<nvidia_smi_log")) < 0:
        return None
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(["start", "end"])
    gpus: dict[str, Fields] = {}
    path: list[str] = []
    fields: Fields = {}
    is_cut = True
    with suppress(ElementTree.ParseError, ValueError):
        parser.feed(text[start:])
        for event, element in cast(list[tuple[str, ElementTree.Element]], parser.read_events()):
            if event == "start":
                path.append(element.tag)
                if len(path) == 2 and element.tag == "gpu":
                    fields = gpus[element.get("id", f"#{len(gpus)}")] = {}
                continue
            if 2 < len(path) < _DEEPEST and path[1] == "gpu":
                fields["/".join(path[2:])] = (element.text or "").strip()
            path.pop()
            is_cut = bool(path)
    return _reading("nvidia-smi -q -x", text, gpus, is_cut)


def _reading(kind: str, text: str, gpus: dict[str, Fields], is_cut: bool) -> Reading:
    cards = [card_of(index, address, fields) for index, (address, fields) in enumerate(gpus.items())]
    complaints = [told for index, fields in enumerate(gpus.values()) for told in complaints_of(index, fields)]
    gaps = ["it is cut short"] * is_cut
    if (attached := _ATTACHED.search(text)) and int(attached[1]) > len(cards):
        gaps.append(f"it holds {len(cards)} of the {counted(int(attached[1]), 'GPU')}")
    health = GpuHealth(cards=cards, complaints=complaints)
    return Reading(kind, {gpu_health.name: health} if cards else {}, gaps)
