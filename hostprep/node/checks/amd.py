"""AMD GPUs."""

from typing import Any

from hostprep.errors import UnsupportedError
from hostprep.node.checks.cards import REBOOT_OR_REPLACE, judge, of_its_like
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Problem, Verdict
from hostprep.node.checks.gpus import gpus_on_bus
from hostprep.node.probe.amd_health import amd_health, kfd_gpus
from hostprep.node.probe.gpu_health import Card
from hostprep.node.probe.system import system
from hostprep.protocol.snapshot import Snapshot
from hostprep.wording import counted

# For a capture, which does not hold the sensors' own.
_USUAL_LIMITS = {"edge": 100, "junction": 110, "memory": 100}
_COOLING = "Have its cooling looked at."


def count(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """ROCm can use every AMD GPU on the PCI bus."""
    on_bus = gpus_on_bus(snapshot, "amd")
    # What only drives a screen may be a CPU's own graphics.
    for_compute, usable = [gpu for gpu in on_bus if not gpu["has_display"]], snapshot[kfd_gpus] or 0
    if not (for_compute or (on_bus and usable)):
        raise UnsupportedError("there is no AMD GPU for ROCm")
    summary = f"ROCm can use {usable} of {counted(max(len(on_bus), policy.gpus or 0), 'GPU')}"
    # A partitioned GPU counts several times.
    if usable >= max(len(for_compute), policy.gpus or 0) and all(gpu["driver"] for gpu in for_compute):
        return Verdict("pass", summary)
    evidence = [f"{gpu['address']}: driver {gpu['driver'] or 'none'}" for gpu in on_bus]
    if usable and not policy.gpus and not snapshot[system]["systemd"]:
        return Verdict("unknown", summary, evidence, "A container sees its host's whole bus.")
    remedy = "See `sudo dmesg | grep amdgpu`, and power the node off and on."
    return Verdict("fail", summary, evidence, remedy)


def ras(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No block of a GPU, XGMI included, has had an uncorrected error, and no bad page is in use."""

    def problem(_: Card, found: dict[str, Any]) -> Problem | None:
        if errors := [f"{number} in {block}" for block, number in found["uncorrected"].items() if number]:
            return Problem("fail", "uncorrected errors", ", ".join(errors), REBOOT_OR_REPLACE)
        pages = found["unretired_pages"]
        return Problem("fail", "bad pages are still in use", str(pages), "sudo reboot") if pages else None

    return judge(snapshot[amd_health], "ras", problem, "no uncorrected error")


def temperature(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """Each sensor is below its critical temperature."""

    def problem(_: Card, sensors: dict[str, Any]) -> Problem | None:
        margins = {at: (limit or _USUAL_LIMITS.get(at, 100)) - now for at, (now, limit) in sensors.items()}
        name = min(margins, key=margins.__getitem__)
        told = f"{name} at {sensors[name][0]:g} C, of {sensors[name][0] + margins[name]:g} C"
        if margins[name] <= 0:
            return Problem("fail", "too hot", told, _COOLING)
        is_near = margins[name] <= policy["amd.temperature.margin"]
        return Problem("warn", "near the limit", told, _COOLING) if is_near else None

    return judge(snapshot[amd_health], "temperatures", problem, "below the limits")


def links(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """Each GPU has as wide a PCIe link and as many XGMI peers as its like, and few replays."""
    cards, remedy = snapshot[amd_health], "Reboot. If it stays, have the card reseated."

    def problem(card: Card, link: dict[str, Any]) -> Problem | None:
        alike = of_its_like(card, cards, "links")
        hive, width = (max(each.get(key) or 0 for each in alike) for key in ("hive", "width"))
        if (link.get("hive") or 0) < hive:
            told = f"a hive of {link['hive'] or 1}, not {hive}"
            return Problem("fail", "XGMI peers are missing", told, remedy)
        if link["width"] and link["width"] < width:
            return Problem("warn", "a narrow link", f"x{link['width']}, and its like have x{width}", remedy)
        if (link["replays"] or 0) >= policy["amd.links.replays"]:
            return Problem("warn", "many replays", str(link["replays"]), remedy)
        return None

    return judge(cards, "links", problem, "no narrow link, and few replays")
