"""The lines of a kernel log that matter to training, whatever their prefix, with repeats folded."""

import os
import re
from typing import TypedDict

_PCI = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_SEVERITY = rf"(?P<device>{_PCI})\.\d: (AER: )?PCIe Bus Error: severity="
_VOLUME = r"\((device )?(?P<device>[\w-]{1,32})\): "
# The first that fits counts.
_KINDS = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("xid", rf"NVRM: Xid \((?:PCI:)?(?P<device>{_PCI})[^)]{{0,60}}\): (?P<code>\d{{1,4}})\b"),
        ("no-start", rf"NVRM: GPU (?P<device>{_PCI}).{{0,10}}RmInitAdapter failed"),
        ("off-bus", rf"(?P<device>{_PCI}).{{0,200}}fallen off the bus|fallen off the bus and is not resp"),
        ("sxid", rf"SXid \(PCI:(?P<device>{_PCI})[.\d]*\): (?P<code>\d{{1,6}}), (Non-f|F)atal"),
        ("sxid", rf"NVSwitch (non-)?fatal error (?P<code>\d{{1,6}}) .{{0,80}}?(?P<device>{_PCI})"),
        ("oom", r"[Oo]ut of memory.{0,40}: Kill(ed)? process \d+.{0,20}?\((?P<device>[^)]{1,32})\)"),
        ("disk-failed", r"(?P<device>nvme\d+): (controller is down|Removing after probe|Disabling device)"),
        ("disk-failed", r"(?P<device>nvme\d+): Device not ready; aborting"),
        ("disk-failed", r"(I/O|critical medium) error, dev (?P<device>nvme\d+|[sv]d[a-z]{1,3})"),
        ("disk-failed", r"Disk failure on (?P<device>\w{1,32})"),
        ("disk-failed", rf"{_VOLUME}(Remounting filesystem read-only|(?!User).*Shutting down file)"),
        ("disk-failed", rf"EXT4-fs error {_VOLUME}"),
        ("disk-slow", r"(?P<device>nvme\d+): I/O .{0,80}timeout"),
        ("pcie-uncorrected", rf"{_SEVERITY}Uncorrect\w+ \(Non-Fatal"),
        ("pcie-fatal", rf"{_SEVERITY}Uncorrect"),
        ("pcie-fatal", rf"(?P<device>{_PCI})\.\d: (DPC: containment event|AER: .{{0,30}}\(Fatal\) error)"),
        ("pcie-corrected", rf"{_SEVERITY}Correct"),
        ("amdgpu-ras", rf"amdgpu (?P<device>{_PCI}).{{0,60}} [1-9]\d* (new )?uncorrectable hardware"),
        ("amdgpu", rf"amdgpu (?P<device>{_PCI}).{{0,40}}(GPU reset begin|Fatal error during GPU init)"),
        ("amdgpu", r"amdgpu.{0,80}ring \S+ timeout(?!, but soft)"),
        ("host-fatal", r"EDAC \w{1,8}: \d+ UE |Kernel panic - not syncing"),
        ("machine-check", r"mce: \[Hardware Error\]"),
        ("lockup", r"(soft lockup|hard LOCKUP) "),
        ("link-lost", r"\b(?P<device>ib\w{1,14}): [Ll]ost carrier"),
        ("port-down", r"mlx5_core \S{1,20} (?P<device>[\w.-]{1,15}): Link down"),
        ("nic", rf"mlx5_core (?P<device>{_PCI}).{{0,80}}(health compromised|High Temp|Fatal error)"),
        ("nic-power", rf"mlx5_core (?P<device>{_PCI}).{{0,80}}insufficient power"),
        ("peermem", r"nvidia-peermem.{0,60}ERROR detected invalid context"),
        ("nccl-crash", r"segfault at .{0,120} in libnccl"),
    )
]
_NEW_BOOT = re.compile(r"^-- (Boot [0-9a-f]+|Reboot) --|(^|\d\] |kernel: |-;|:\d\d )Linux version \d+\.\d+")
# Every line of a kind has one of these words, and looking for them is much quicker than for the patterns.
WORDS = (
    *("Xid", "fallen off", "NVSwitch", "amdgpu", "RmInitAdapter", "ut of memory"),
    *("PCIe Bus", "DPC: ", "(Fatal)", " UE ", "Kernel panic", "mce: ", "soft lockup", "hard LOCKUP"),
    *("nvme", "Remounting", "Shutting down file", "error, dev ", "Disk failure", "EXT4-fs error"),
    *("ost carrier", "mlx5_core", "nvidia-peermem", "libnccl"),
    *("-- Boot", "-- Reboot", "Linux version"),
)
_MOST_KINDS_OF_EVENT = 200  # of one kind, so that a flood of OOM kills cannot crowd an Xid out
_LONGEST_LINE = 300
_MESSAGE = re.compile(r'"MESSAGE" ?: ?"')  # in the journal's JSON


class Event(TypedDict):
    kind: str
    device: str
    code: int | None
    count: int
    line: str  # the latest
    boots: int  # how many of them it came up in
    is_old: bool  # it has not come up since the last boot


class EventTally:
    def __init__(self) -> None:
        self._events: dict[str, dict[tuple[str, int | None], Event]] = {}

    @property
    def events(self) -> list[Event]:
        return [event for of_kind in self._events.values() for event in of_kind.values()]

    def reboot(self) -> None:
        for event in self.events:
            event["is_old"] = True

    def feed(self, text: str) -> None:
        """Whole lines."""
        starts = set()
        for word in WORDS:
            at = text.find(word)
            while at >= 0:
                # From its line's start if that is near; JSON may have a whole journal on one line.
                near = max(at - _LONGEST_LINE, 0)
                start = max(text.rfind("\n", near, at) + 1, near)
                starts.add(max([start, *(found.end() for found in _MESSAGE.finditer(text, start, at))]))
                at = text.find(word, at + len(word))
        for start in sorted(starts):
            self._see(text[start : start + 2 * _LONGEST_LINE].partition("\n")[0].partition('","')[0])

    def _see(self, line: str) -> None:
        for kind, pattern in _KINDS:
            if found := pattern.search(line):
                fields = found.groupdict()
                if kind == "sxid" and "on-fatal" not in line:
                    kind = "sxid-fatal"
                elif kind == "xid" and " Nonfatal " in line:
                    kind = "xid-nonfatal"
                self._count(kind, fields.get("device") or "", fields.get("code"), line)
                return
        if _NEW_BOOT.search(line):
            self.reboot()

    def _count(self, kind: str, device: str, code: str | None, line: str) -> None:
        of_kind, number = self._events.setdefault(kind, {}), int(code) if code else None
        if (device, number) not in of_kind and len(of_kind) >= _MOST_KINDS_OF_EVENT:
            device = "others"
        new = Event(kind=kind, device=device, code=number, count=0, line="", boots=0, is_old=True)
        event = of_kind.setdefault((device, number), new)
        event["count"], event["boots"] = event["count"] + 1, event["boots"] + event["is_old"]
        event["line"], event["is_old"] = line.strip()[:_LONGEST_LINE], False


def read_kmsg(descriptor: int) -> list[str]:
    """The messages that are waiting on an open, non-blocking /dev/kmsg."""
    records = bytearray()
    while True:
        try:
            if not (record := os.read(descriptor, 16384)):
                break
            records += record
        except BrokenPipeError:
            continue  # older records have been overwritten
        except OSError:
            break
    return [line.partition(";")[2] for line in records.decode(errors="replace").splitlines()]
