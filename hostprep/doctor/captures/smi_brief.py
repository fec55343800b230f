"""nvidia-smi's shorter outputs: `nvlink -s`, its table, and its own errors."""

import re

from hostprep.doctor.captures.parsed import Parsed
from hostprep.node.probe.gpu_health import Card, GpuHealth, gpu_health

_GPU = re.compile(r"^[ \t]{0,20}GPU (\d{1,4}): (.{1,80}?) \(UUID: .*$", re.MULTILINE)
_LINK = re.compile(r"Link (\d{1,3}): (<inactive>|[\d.]{1,12} GB/s)")
_ALL_DOWN = re.compile(r"all links are inactive", re.IGNORECASE)
_TABLE = re.compile(r"\| NVIDIA-SMI \d")
_ROW = re.compile(r"^\| {1,3}(\d{1,3})  \S.{0,60}\| *([0-9A-F]{8}:\S+) ", re.MULTILINE)
_COMPLAINT = re.compile(
    r"^(?:Failed to initialize NVML|NVIDIA-SMI has failed|Unable to determine the device handle"
    r"|No devices were found|WARNING: infoROM is corrupted|\|.{0,100}ERR!).{0,200}",
    re.MULTILINE,
)


def read_nvlinks(text: str) -> Parsed | None:
    parts, cards = _GPU.split(text), []
    for index, name, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        states = {int(link): state for link, state in _LINK.findall(body)}
        down = [link for link, state in states.items() if not state.lstrip("0.")[0].isdigit()]
        links = {"up": len(states) - len(down), "down": down} if states or _ALL_DOWN.search(body) else None
        cards.append(Card(index=int(index), name=name, address=None, values={"nvlinks": links}, errors={}))
    if not any(card["values"]["nvlinks"] for card in cards):
        return None  # `nvidia-smi -L` has the same headings
    last_line = parts[-1].rstrip().rpartition("\n")[2]
    is_cut = not parts[-1].strip() or (last_line.lstrip().startswith("Link") and not _LINK.search(last_line))
    if len(cards) > 1 and all(ends := [card["values"]["nvlinks"] for card in cards[-2:]]):
        before, last = (links["up"] + len(links["down"]) for links in ends)
        is_cut = is_cut or 0 < last < before
    # Half a list of links would pass for links that are down.
    health = GpuHealth(cards=cards[:-1] if is_cut and len(cards) > 1 else cards, complaints=[])
    return Parsed("nvidia-smi nvlink -s", {gpu_health.name: health}, is_cut)


def read_table(text: str) -> Parsed | None:
    complaints = [" ".join(found.split()) for found in _COMPLAINT.findall(text)]
    if not (complaints or _TABLE.search(text)):
        return None
    cards = [
        Card(index=int(index), name="", address=address[4:].lower(), values={}, errors={})
        for index, address in _ROW.findall(text)
    ]
    sections = {gpu_health.name: GpuHealth(cards=cards, complaints=complaints)} if cards or complaints else {}
    is_alone = "NVSMI LOG" not in text and "<nvidia_smi_log" not in text
    gaps = ["it tells little of a GPU's health; `nvidia-smi -q` tells more"] if is_alone else []
    return Parsed("nvidia-smi", sections, gaps=gaps)
