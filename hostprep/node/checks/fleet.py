"""What shows only among several hosts: the odd one out, a clock that is off, peers that cannot meet."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from hostprep.errors import HostprepError, UnsupportedError
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import NONSENSE, Findings, Status, Verdict, could_not_look
from hostprep.node.checks.rdma import rates_text
from hostprep.node.probe.amd_health import amd_health
from hostprep.node.probe.gpu_health import gpu_health
from hostprep.node.probe.hardware import driver_signs, nvidia_module, pci_gpus
from hostprep.node.probe.interconnect import nccl, rdma
from hostprep.node.probe.kernels import kernels
from hostprep.protocol.snapshot import Snapshot
from hostprep.wording import counted, some_of


@dataclass(frozen=True)
class Member:
    snapshot: Snapshot
    policy: CheckPolicy
    interface: str | None = None  # on the network for training
    clock: tuple[float, float] | None = None  # the bounds of its offset from the controller's
    unreached: Mapping[str, str] | None = None  # None if it did not try


def _firmware(member: Member) -> str:
    health, ports = member.snapshot.get(gpu_health, None), member.snapshot.get(rdma, None)
    cards = [*(health["cards"] if health else ()), *member.snapshot.get(amd_health, [])]
    versions = {f"VBIOS {card['values']['vbios']}" for card in cards if card["values"].get("vbios")}
    versions |= {f"adapter {at['firmware']}" for at in (ports["ports"] if ports else ()) if at["firmware"]}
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
    more_is_fine: bool = False  # of a count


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
        more_is_fine=True,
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
    "fleet.clock": "The host's clock agrees with most of the fleet.",
    "fleet.peers": "It reaches each peer on the ports that NCCL picks at random.",
}
_NOTHING_TO_COMPARE = Verdict("skip", "there is nothing to compare")


def compare(members: Mapping[str, Member]) -> dict[str, Findings]:
    """Hosts are compared with those that have the same model of GPU."""
    findings: dict[str, Findings] = {name: {} for name in members}
    if len(members) < 2:
        return findings
    models = {name: _model(member) for name, member in members.items()}
    for check, trait in TRAITS.items():
        values, verdicts = _values(members, trait)
        alike: dict[object, dict[str, list[str]]] = {}
        for name, value in values.items():
            alike.setdefault(trait.across_models or models[name], {}).setdefault(value, []).append(name)
        for hosts_by_value in alike.values():
            for value, names in hosts_by_value.items():
                verdicts |= dict.fromkeys(names, _among(value, hosts_by_value, trait))
        for name in members:
            findings[name][check] = verdicts.get(name, _NOTHING_TO_COMPARE)
    usual_clock = _usual_clock([member.clock for member in members.values() if member.clock])
    for name, member in members.items():
        findings[name] |= {"fleet.clock": _clock(member, usual_clock), "fleet.peers": _peers(member)}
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
            values |= {name: str(value)} if (value := trait.of(member)) else {}
        except UnsupportedError:
            pass
        except (HostprepError, *NONSENSE) as error:
            unread[name] = could_not_look(error)
    return values, unread


def _among(own: str, hosts_by_value: Mapping[str, list[str]], trait: Trait) -> Verdict:
    count = len(hosts_by_value[own])
    if count == len(hosts_by_value) == 1:
        return _NOTHING_TO_COMPARE
    as_common = [value for value, names in hosts_by_value.items() if value != own and len(names) >= count]
    if not any(not trait.more_is_fine or int(value) > int(own) for value in as_common):
        return Verdict("pass", f"{trait.name} as on {counted(count - 1, 'other')}: {own}")
    evidence = [f"{value}: {some_of(names, 4)}" for value, names in hosts_by_value.items()]
    return Verdict(trait.status, f"the odd one out in its {trait.name}", evidence, trait.remedy)


def _usual_clock(clocks: list[tuple[float, float]]) -> tuple[float, float] | None:
    if len(clocks) < 2:
        return None
    if len(clocks) == 2:  # the controller's own clock breaks the tie
        clocks = [*clocks, (0.0, 0.0)]
    earliest, latest = (statistics.median(bounds) for bounds in zip(*clocks, strict=True))
    return earliest, latest


def _clock(member: Member, usual: tuple[float, float] | None) -> Verdict:
    if member.clock is None or usual is None:
        return Verdict("unknown", "the clocks were not compared", ["it takes two hosts that answer"])
    earliest, latest = usual
    ahead, behind = member.clock[0] - latest, earliest - member.clock[1]
    if max(ahead, behind) <= member.policy["fleet.clock.seconds"]:
        return Verdict("pass", "its clock agrees with the others'")
    told = f"at least {max(ahead, behind):.0f} s {'ahead' if ahead > 0 else 'behind'}"
    remedy = "hostprep apply --only network; see `chronyc tracking`"
    return Verdict("warn", "its clock is off", [told], remedy)


def _peers(member: Member) -> Verdict:
    if member.interface is None:
        return Verdict("skip", "it has no network for training in common with others")
    if member.unreached is None:
        evidence = ["a snapshot cannot try, and a silent host did not"]
        return Verdict("unknown", "its peers were not tried", evidence)
    if not member.unreached:
        return Verdict("pass", "it reaches its peers")
    evidence = [f"{name} at {why}" for name, why in member.unreached.items()]
    remedy = "hostprep apply --only access opens ufw to the peers; see also the provider's security groups."
    return Verdict("fail", f"it cannot reach {some_of(list(member.unreached), 3)}", evidence, remedy)
