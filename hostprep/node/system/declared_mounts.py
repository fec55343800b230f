"""What fstab and systemd's mount units want mounted. Nothing here touches a mount point."""

import os
from dataclasses import dataclass

from hostprep.node.system import fstab
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import unescape
from hostprep.protocol import paths

_TAGS = {"UUID": "by-uuid", "LABEL": "by-label", "PARTUUID": "by-partuuid", "PARTLABEL": "by-partlabel"}


@dataclass(frozen=True)
class DeclaredMount:
    source: str
    fstype: str
    options: tuple[str, ...] = ()

    @property
    def server(self) -> str | None:
        """Of an NFS mount."""
        return self.source.partition(":/")[0].strip("[]") if self.fstype.startswith("nfs") else None

    @property
    def device(self) -> str | None:
        tag, _, value = self.source.partition("=")
        if tag in _TAGS:
            return f"/dev/disk/{_TAGS[tag]}/" + value.strip('"').replace("/", "\\x2f").replace(" ", "\\x20")
        return self.source if self.source.startswith("/dev/") else None

    @property
    def is_bind(self) -> bool:
        return "bind" in self.options or "rbind" in self.options

    @property
    def is_by_hand(self) -> bool:
        return "noauto" in self.options and "x-systemd.automount" not in self.options


def declared_mounts(machine: Machine) -> dict[str, DeclaredMount]:
    """By mount point, without the root. A unit outranks a line of fstab, as it does for systemd."""
    found, units = {}, machine.glob(f"{paths.UNITS}/*.mount")
    try:
        rows = fstab.rows(machine)
    except PermissionError:  # systemd has made a unit of each line
        rows, units = [], [*machine.glob("/run/systemd/generator/*.mount"), *units]
    for row in rows:
        if len(row) > 2:
            options = tuple("".join(row[3:4]).split(","))
            found[unescape(row[1])] = DeclaredMount(unescape(row[0]), row[2], options)
    for unit in units:
        if os.access(machine.path(unit), os.R_OK):
            settings = (line.replace("%%", "%").partition("=") for line in machine.lines(unit))
            keys = {name.strip(): value.strip() for name, _, value in settings}
            options = tuple(keys.get("Options", "").split(","))
            found[keys.get("Where", "")] = DeclaredMount(keys.get("What", ""), keys.get("Type", ""), options)
    points = {os.path.normpath(point): each for point, each in found.items() if point.startswith("/")}
    return {point: each for point, each in points.items() if point.strip("/")}
