"""What shows only among several hosts: the odd one out, a clock that is off, peers that cannot meet."""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from hostprep.checks.findings import NONSENSE, Findings, Status, Verdict
from hostprep.checks.rdma import rates_text
from hostprep.checks.site import Site
from hostprep.errors import HostprepError
from hostprep.node.machine import UnsupportedError
from hostprep.node.probe.amd_health import amd_health
from hostprep.node.probe.gpu_health import gpu_health
from hostprep.node.probe.hardware import driver_signs, nvidia_module, pci_gpus
from hostprep.node.probe.interconnect import nccl, rdma
from hostprep.node.probe.kernels import kernels
from hostprep.node.snapshot import Snapshot
from hostprep.node.wording import counted, some_of


@dataclass(frozen=True)
class Member:
    snapshot: Snapshot
    site: Site
    interface: str | None = None  # on the network for training
    clock: tuple[float, float] | None = None  # between which its lead over the controller's lies
    unreached: Mapping[str, str] | None = None  # None if it did not try


def _firmware(member: Member) -> str:
    health, ports = member.snapshot.get(gpu_health, None), member.snapshot.get(rdma, None)
    cards = [*(health["cards"] if health else ()), *member.snapshot.get(amd_health, [])]
    versions = {f"VBIOS {card['values']['vbios']}" for card in cards if card["values"].get("vbios")}
    versions |= {
        f"adapter {port['firmware']}" for port in (ports["ports"] if ports else ()) if port["firmware"]
    }
    return ", ".join(sorted(versions))


def _mtu(member: Member) -> str:
    return str(member.snapshot[nccl]["interfaces"].get(member.interface or "", ""))


@dataclass(frozen=True)
class Trait:
    name: str
    of: Callable[[Member], str]  # empty where it has none
    status: Status
    remedy: str
    across_models: bool = False


TRAITS = {
    "fleet.driver": Trait(
        "driver",
        lambda member: member.snapshot[nvidia_module] or member.snapshot[driver_signs]["amdgpu"] or "",
        "warn",
        "hostprep apply --upgrade --reboot brings all to one version.",
    ),
    "fleet.kernel": Trait(
        "kernel",
        lambda member: member.snapshot[kernels]["running"],
        "warn",
        "hostprep apply --upgrade --reboot",
    ),
    "fleet.firmware": Trait("firmware", _firmware, "warn", "Ask your provider to bring it into line."),
    "fleet.gpus": Trait(
        "number of GPUs",
        lambda member: str(len(member.snapshot[pci_gpus]) or ""),
        "fail",
        "Power it off and on. If it is meant to have fewer, silence this check for it.",
    ),
    "fleet.links": Trait(
        "RDMA links",
        lambda member: rates_text(member.snapshot[rdma]["ports"]) or "none active",
        "warn",
        "Have its cables looked at; the slowest node sets the pace of all.",
    ),
    "fleet.mtu": Trait("MTU", _mtu, "fail", "Give all one MTU, or large packets vanish.", across_models=True),
}
OTHERS = {
    "fleet.clock": "Its clock agrees with most others'.",
    "fleet.peers": "It reaches each peer on the ports that NCCL picks at random.",
}


def compare(members: Mapping[str, Member]) -> dict[str, Findings]:
    """Hosts are compared with those that have the same model of GPU."""
    findings: dict[str, Findings] = {name: {} for name in members}
    if len(members) < 2:
        return findings
    models = {name: _model(member) for name, member in members.items()}
    for check, trait in TRAITS.items():
        values, unread = _values(members, trait)
        for name in members:
            alike = {
                at: value for at, value in values.items() if trait.across_models or models[at] == models[name]
            }
            findings[name][check] = unread.get(name) or _among(name, alike, trait)
    for name, member in members.items():
        findings[name] |= {"fleet.clock": _clock(member, members), "fleet.peers": _peers(member)}
    return findings


def _model(member: Member) -> frozenset[str]:
    with suppress(HostprepError, *NONSENSE):
        return frozenset(gpu["device"] for gpu in member.snapshot[pci_gpus])
    return frozenset()


def _values(members: Mapping[str, Member], trait: Trait) -> tuple[dict[str, str], dict[str, Verdict]]:
    values: dict[str, str] = {}
    unread = {}
    for name, member in members.items():
        try:
            values |= {name: value} if (value := trait.of(member)) else {}
        except UnsupportedError:
            pass
        except HostprepError as error:
            unread[name] = Verdict("unknown", "could not look", [error.message], error.remedy)
        except NONSENSE as error:
            unread[name] = Verdict("unknown", "its readings make no sense", [repr(error)])
    return values, unread


def _among(name: str, values: dict[str, str], trait: Trait) -> Verdict:
    if name not in values or len(values) < 2:
        return Verdict("skip", "there is nothing to compare")
    own, counts = values[name], Counter(values.values())
    rivals = {value: count for value, count in counts.items() if value != own}
    is_odd = max(rivals.values(), default=0) >= counts[own]
    if trait is TRAITS["fleet.gpus"]:  # more is never the fault
        is_odd = any(int(value) > int(own) and count >= counts[own] for value, count in rivals.items())
    if not is_odd:
        return Verdict("pass", f"{trait.name} as on {counted(counts[own] - 1, 'other')}: {own}")
    evidence = [f"{value}: {some_of([at for at in values if values[at] == value], 4)}" for value in counts]
    return Verdict(trait.status, f"the odd one out in its {trait.name}", evidence, trait.remedy)


def _clock(member: Member, members: Mapping[str, Member]) -> Verdict:
    clocks = [other.clock for other in members.values() if other.clock]
    if member.clock is None or len(clocks) < 2:
        return Verdict("unknown", "the clocks were not compared", ["it takes two hosts that answer"])
    # The controller's own clock breaks a tie between two.
    clocks += [(0.0, 0.0)] * (len(clocks) == 2)
    earliest, latest = (statistics.median(bounds) for bounds in zip(*clocks, strict=True))
    ahead, behind = member.clock[0] - latest, earliest - member.clock[1]
    if max(ahead, behind) <= member.site["fleet.clock.seconds"]:
        return Verdict("pass", "its clock agrees with the others'")
    told = f"at least {max(ahead, behind):.0f} s {'ahead' if ahead > 0 else 'behind'}"
    return Verdict(
        "warn", "its clock is off", [told], "hostprep apply --only network; see `chronyc tracking`"
    )


def _peers(member: Member) -> Verdict:
    if member.interface is None:
        return Verdict("skip", "it has no network for training in common with others")
    if member.unreached is None:
        return Verdict(
            "unknown", "its peers were not tried", ["a snapshot cannot try, and a silent host did not"]
        )
    if not member.unreached:
        return Verdict("pass", "it reaches its peers")
    evidence = [f"{name} at {why}" for name, why in member.unreached.items()]
    remedy = "hostprep apply --only access opens ufw to the peers; see also the provider's security groups."
    return Verdict("fail", f"it cannot reach {some_of(list(member.unreached), 3)}", evidence, remedy)
