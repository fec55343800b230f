"""The machines that a model is held against: named on the command line, or seen by the probe."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hostprep.config.textfile import did_you_mean
from hostprep.errors import InputError
from hostprep.wording import counted, size_text

MIB, GIB = 2**20, 2**30
GPUS_IN_A_NODE = 8  # as they are usually rented
# MiB as the driver reports them, by the gigabytes that the card is sold with. The first is the default.
_CARDS: Mapping[str, Mapping[int, int]] = {
    "P40": {24: 23040},
    "P100": {16: 16384},
    "V100": {16: 16384, 32: 32768},
    "V100S": {32: 32768},
    "T4": {16: 15360},
    "A10": {24: 23028},
    "A10G": {24: 23028},
    "A30": {24: 24576},
    "A40": {48: 46068},
    "A100": {40: 40960, 80: 81920},
    "A800": {40: 40960, 80: 81920},
    "L4": {24: 23034},
    "L40": {48: 46068},
    "L40S": {48: 46068},
    "H20": {96: 97871},
    "H100": {80: 81559, 94: 95830},
    "H100NVL": {94: 95830},
    "H800": {80: 81559},
    "H200": {141: 143771},
    "H200NVL": {141: 143771},
    "GH200": {96: 97871, 144: 146831},
    "B200": {180: 183359, 192: 183359},
    "GB200": {186: 189471, 192: 189471},
    "B300": {288: 275040},
    "A4000": {16: 16376},
    "A5000": {24: 24564},
    "A6000": {48: 49140},
    "6000ADA": {48: 49140},
    "PRO6000": {96: 97887},
    "8000": {48: 46080},
    "2080TI": {11: 11264},
    "3060": {12: 12288},
    "3090": {24: 24576},
    "4080": {16: 16376},
    "4090": {24: 24564},
    "5080": {16: 16303},
    "5090": {32: 32607},
    "MI210": {64: 65520},
    "MI300X": {192: 196592},
    "MI325X": {256: 262128},
    "MI355X": {288: 294896},
}
_WITHOUT_BF16 = ("P40", "P100", "V100", "V100S", "T4", "8000", "2080TI")
_BESIDE_THE_POINT = (
    r"NVIDIA|AMD|TESLA|GEFORCE|INSTINCT|RTX|SXM[2-6]?|PCIE|HBM\dE?|BLACKWELL|QUADRO|GENERATION"
)
_MOST_GPUS = 100_000
# Rented nodes have between two and four times their GPUs' memory.
_USUAL_HOST_SHARE = 2
_EXAMPLES = "Write it like 8xH100, 4xA100-80GB or 1x24GB."


@dataclass(frozen=True)
class Hardware:
    nodes: int
    processes: int  # on each node
    gpu: str | None  # None for CPU ranks
    gpu_memory: int
    host_memory: int  # of a node
    has_bf16: bool = True
    assumptions: list[str] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes

    def __str__(self) -> str:
        ranks = f"{self.processes}x {self.gpu} ({size_text(self.gpu_memory)})"
        if not self.gpu:
            ranks = counted(self.processes, "CPU rank")
        return f"{counted(self.nodes, 'node')} with {ranks} and {size_text(self.host_memory)} of host memory"


def named_hardware(gpus: str, nodes: int | None, host_memory: int | None) -> Hardware:
    found = re.fullmatch(
        r"(?:(\d{1,9})\s*[x\u00d7*]\s*)?(.+?)(?:(?::|(?<!RT)(?<!GT)[x\u00d7*])\s*(\d{1,5}))?",
        gpus.strip(),
        re.IGNORECASE,
    )
    if not found or not 0 < (count := int(found[1] or found[3] or 1)) <= _MOST_GPUS:
        raise InputError(f"--gpus: cannot read {gpus!r}", _EXAMPLES)
    name, memory, assumptions = _card(found[2])
    if nodes is None and count > GPUS_IN_A_NODE:
        if count % GPUS_IN_A_NODE == 0:
            nodes, count = count // GPUS_IN_A_NODE, GPUS_IN_A_NODE
        taken = f"{nodes} nodes" if nodes else "one node"
        assumptions.append(f"Taken as {taken} of {count}. With --nodes, --gpus counts those of one node.")
    if host_memory is None:
        host_memory = _USUAL_HOST_SHARE * count * memory
        assumptions.append(
            "Host memory is taken as twice a node's GPU memory. Give the real one with --host-memory."
        )
    return Hardware(nodes or 1, count, name, memory, host_memory, name not in _WITHOUT_BF16, assumptions)


def memory_size(typed: str) -> int:
    """Memory is sold by the GB and built by the GiB."""
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?)\s*([MGT]?)(?:I?B)?", typed.strip().upper())
    if not found or not float(found[1]):
        raise InputError(f"--host-memory: cannot read {typed!r}", "Write it like 512GiB or 1.5TiB.")
    return int(float(found[1]) * {"M": MIB, "T": 1024 * GIB}.get(found[2], GIB))


def _card(typed: str) -> tuple[str, int, list[str]]:
    words = re.sub(_BESIDE_THE_POINT, " ", typed.upper())
    sized = re.fullmatch(r"(?:(.*?)[\s_-]+)?([1-9]\d{0,3})\s*G(?:I?B)?[\s_-]*", words)
    name, sold_as = re.sub(r"[\s_-]", "", (sized[1] or "") if sized else words), sized and int(sized[2])
    if sizes := _CARDS.get(name):
        usual = next(iter(sizes))
        is_unclear = not sold_as and max(sizes.values()) >= 2 * sizes[usual]
        said = f"{name} is taken as the {usual} GB card; the other is {name}-{max(sizes)}GB."
        return name, sizes.get(sold_as or usual, (sold_as or 0) * 1024) * MIB, [said] if is_unclear else []
    if sold_as:
        unknown = [f"{name} is no GPU that hostprep knows; it is taken to have bf16."] if name else []
        return name or "GPU", sold_as * GIB, unknown
    remedy = f"{did_you_mean(name, list(_CARDS))} Add its memory, as in 8x{name}-48GB.".strip()
    problem = f"--gpus: {typed!r} is no GPU that hostprep knows"
    raise InputError(problem, _EXAMPLES if len(name) < 2 else remedy)
