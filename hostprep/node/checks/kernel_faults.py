"""What the kernel's log tells. A fault from before the last boot is at most a warning."""

from collections.abc import Callable

from hostprep.node.checks.cards import PROVIDER, REBOOT_OR_REPLACE, RESET
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Problem, Status, Verdict, worst_of
from hostprep.node.probe.kernel_events import kernel_events
from hostprep.node.system.kernel_log import Event
from hostprep.protocol.snapshot import Snapshot

Meaning = tuple[Status, str, str]  # with its summary and remedy

# By the immediate actions in NVIDIA's Xid catalog.
_IGNORE = {14, 37, 38, 43, 44, 45, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
_RESTART_APP = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 80, 88, 89, 94, 139),
    *range(68, 73),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
}
_RESET_GPU = {46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, *range(144, 151), 155, 156, 158}
_NAMES = {
    13: "a graphics exception",
    31: "a memory page fault",
    48: "a double-bit ECC error",
    64: "a failed row remapping",
    74: "an NVLink error",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    109: "a context switch timeout",
    119: "a GSP timeout",
    120: "a GSP error",
}
_POWER_CYCLE = "Power the node off and on."
_RESEAT = "See what it is with `lspci -s {device}`, and have it reseated."
_CABLE = "Have its cable or transceiver replaced."
# By an event's kind. Its fields fill the braces.
_MEANINGS: dict[str, Meaning] = {
    "off-bus": ("fail", "a GPU has fallen off the bus", _POWER_CYCLE),
    "no-start": ("fail", "the driver could not start a GPU", f"{_POWER_CYCLE} If it stays: {PROVIDER}"),
    "sxid": ("warn", "SXid {code}: a non-fatal NVSwitch error", "Restart the job if it has failed."),
    "sxid-fatal": ("fail", "SXid {code}: a fatal NVSwitch error", "Reboot; that resets all switches."),
    "oom": (
        "warn",
        "memory ran out, and the kernel killed {device}",
        "Offload less to the CPU, use fewer data loader workers, or raise the container's limit.",
    ),
    "disk-slow": ("warn", "{device} has timed out", "See `sudo nvme smart-log`, and its firmware."),
    "disk-failed": ("fail", "{device} has failed", "Copy the checkpoints off it, then have it replaced."),
    "pcie-fatal": ("fail", "an uncorrected PCIe error at {device}", _RESEAT),
    "pcie-uncorrected": ("warn", "an uncorrected PCIe error at {device}", _RESEAT),
    "pcie-corrected": ("warn", "many corrected PCIe errors at {device}", _RESEAT),
    "amdgpu": ("fail", "an AMD GPU has hung or did not start", _POWER_CYCLE),
    "amdgpu-ras": ("fail", "an AMD GPU has had an uncorrectable error", REBOOT_OR_REPLACE),
    "host-fatal": ("fail", "a panic, or an uncorrected error in the host's memory", PROVIDER),
    "machine-check": ("warn", "the CPU reports a hardware error", "See the BMC's event log."),
    "lockup": ("warn", "a CPU was stuck", "The stack trace after this line in dmesg says where."),
    "nic": ("fail", "an adapter reports a fault of its own", f"Reboot. If it comes back: {PROVIDER}"),
    "nic-power": (
        "warn",
        "an adapter says that its slot gives too little power",
        "Nothing, unless it fails.",
    ),
    "peermem": ("warn", "nvidia-peermem has met an invalid context", "A newer driver fixes this."),
    "nccl-crash": ("warn", "a program has crashed inside NCCL", "Run it with NCCL_DEBUG=INFO."),
}


def _by_kind(event: Event) -> Meaning:
    status, summary, remedy = _MEANINGS[event["kind"]]
    return status, summary.format_map(event), remedy.format_map(event)


def _xid(event: Event) -> Meaning | None:
    code = event["code"]
    name = f"Xid {code}" + (f", {_NAMES[code]}" if code in _NAMES else "")
    if code == 79:
        return _MEANINGS["off-bus"]
    if event["kind"] in _MEANINGS:
        return _by_kind(event)
    if code in _IGNORE or (code == 154 and "to 0x0 (None)" in event["line"]):
        return None
    if event["kind"] == "xid-nonfatal":
        return "warn", f"{name}: a non-fatal NVLink error", "Nothing, unless it keeps coming."
    if code == 63:
        return "fail", "Xid 63: faulty memory stays in use until a reset", RESET
    if code in _RESTART_APP:
        remedy = "Restart the job. It is mostly the program's fault, unless it keeps to one GPU."
        return "warn", f"{name}: a program has crashed", remedy
    if code in _RESET_GPU:
        return "fail", f"{name}: the GPU needs a reset", RESET
    if code in (151, 154):
        return "fail", f"{name}: the driver asks for recovery", "sudo reboot"
    if code == 54:
        return "fail", "Xid 54: a GPU lacks its auxiliary power", "Have its power cables looked at."
    return "warn", f"{name}: NVIDIA advises asking its support", "Run nvidia-bug-report.sh for them."


def _verdict(
    snapshot: Snapshot, kinds: list[str], well: str, meaning_of: Callable[[Event], Meaning | None] = _by_kind
) -> Verdict:
    problems, ignored = [], []
    for event in (event for event in snapshot[kernel_events] if event["kind"] in kinds):
        told = f"{event['count']} times, last: {event['line']}" if event["count"] > 1 else event["line"]
        if (meaning := meaning_of(event)) is None:
            ignored.append(told)
            continue
        status, summary, remedy = meaning
        if status == "fail" and event["boots"] > 1:
            summary, remedy = f"{summary}, in {event['boots']} boots", PROVIDER
        if event["is_old"]:
            status, summary, told = "warn", f"before the last boot, {summary}", f"earlier boot: {told}"
            remedy = remedy if event["boots"] > 1 else "Nothing, unless it comes back."
        problems.append((event["is_old"], Problem(status, summary, told, remedy)))
    if not problems:
        return Verdict("pass", well, ignored)
    return worst_of([problem for _, problem in sorted(problems, key=lambda found: found[0])], None, ignored)


def xid(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No GPU has fallen off the bus, or has reported an Xid that NVIDIA says to act on."""
    return _verdict(snapshot, ["xid", "xid-nonfatal", "off-bus", "no-start"], "no Xid to act on", _xid)


def sxid(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No NVSwitch has reported an error."""
    return _verdict(snapshot, ["sxid", "sxid-fatal"], "no NVSwitch error")


def oom(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """The OOM killer has not struck."""
    return _verdict(snapshot, ["oom"], "no process was killed for memory")


def disks(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No disk has timed out or failed, and no file system has shut itself down."""
    return _verdict(snapshot, ["disk-failed", "disk-slow"], "no disk error")


def pcie(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No PCIe device has had an uncorrected error, or many corrected ones."""

    def meaning(event: Event) -> Meaning | None:
        is_rare = event["kind"] == "pcie-corrected" and event["count"] < policy["kernel.pcie.corrected"]
        return None if is_rare else _by_kind(event)

    kinds = ["pcie-fatal", "pcie-uncorrected", "pcie-corrected"]
    return _verdict(snapshot, kinds, "no PCIe error to act on", meaning)


def amdgpu(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No AMD GPU has hung, been reset, or had an uncorrectable error."""
    return _verdict(snapshot, ["amdgpu", "amdgpu-ras"], "no AMD GPU was reset")


def host(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """There has been no panic, no uncorrected error in the host's memory, no machine check and no lockup."""
    return _verdict(snapshot, ["host-fatal", "machine-check", "lockup"], "no panic or machine check")


def network(snapshot: Snapshot, policy: CheckPolicy) -> Verdict:
    """No InfiniBand link flaps, and neither an adapter, nvidia-peermem nor NCCL has crashed."""

    def meaning(event: Event) -> Meaning | None:
        flaps, summary = policy["kernel.network.flaps"], f"the link {event['device']} flaps"
        if event["kind"] == "link-lost" and event["count"] > 1:
            return "fail" if event["count"] >= flaps else "warn", summary, _CABLE
        # A port also says so when it is set up.
        if event["kind"] == "port-down" and event["count"] >= flaps * event["boots"]:
            return "warn", summary, _CABLE
        return _MEANINGS.get(event["kind"])

    kinds = ["link-lost", "port-down", "nic", "nic-power", "peermem", "nccl-crash"]
    return _verdict(snapshot, kinds, "no link flaps, and no crash", meaning)
