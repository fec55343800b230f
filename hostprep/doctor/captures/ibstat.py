"""`ibstat` and `ibstatus`."""

import re

from hostprep.doctor.captures.parsed import Parsed
from hostprep.node.probe.interconnect import Rdma, RdmaPort, rdma

_ADAPTER = re.compile(r"(?:CA|Infiniband device) '([^']{1,64})'(?: port (\d+) status:)?")
_PORT = re.compile(r"Port (\d+):")
_NAMES = {"phys state": "physical state", "link_layer": "link layer"}
_NEEDED = {"state", "physical state", "rate", "link layer"}


def read(text: str) -> Parsed | None:
    ports: dict[str, dict[str, str]] = {}
    adapter, complaints, awaits_port = "", [], False
    of_adapter: dict[str, str] = {}
    fields = of_adapter
    for line in map(str.strip, text.splitlines()):
        if line.startswith("ibpanic:"):
            complaints.append(line[:200])
        elif found := _ADAPTER.fullmatch(line):
            adapter, awaits_port = found[1], not found[2]
            fields = of_adapter = {}
            ports |= {f"{adapter}:{found[2]}": fields} if found[2] else {}
        elif adapter and (found := _PORT.fullmatch(line)):
            fields = ports[f"{adapter}:{found[1]}"] = dict(of_adapter)
            awaits_port = False
        elif adapter and len(fields) < 50:
            name, _, value = line.partition(":")
            fields.setdefault(_NAMES.get(name, name.lower()), value.strip())
    if not (adapter or complaints):
        return None
    whole = [_port(name, told) for name, told in ports.items() if all(map(told.get, _NEEDED))]
    sections = {rdma.name: Rdma(ports=whole, complaints=complaints)} if whole or complaints else {}
    return Parsed("ibstat", sections, is_cut=awaits_port or len(whole) < len(ports))


def _port(name: str, told: dict[str, str]) -> RdmaPort:
    rate = re.match(r"\d{1,6}(\.\d+)?", told["rate"])
    return RdmaPort(
        name=name,
        model=told.get("ca type", ""),
        firmware=told.get("firmware version", ""),
        layer=told["link layer"],
        state=told["state"].split()[-1].lower(),
        physical=told["physical state"].split()[-1].lower(),
        rate=float(rate[0]) if rate else 0,
        counters={},
    )
