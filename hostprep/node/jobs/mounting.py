"""Mounts a job's volumes as they become available. It runs as root, beside the supervisor."""

import time

from hostprep.node.system.declared_mounts import DeclaredMount
from hostprep.node.system.machine import Machine
from hostprep.node.writer.locking import current_lease

_PAUSE_SECONDS = 5


def mount_all(machine: Machine, units: list[str]) -> None:
    """Each of the mount units once: what someone unmounts later stays so."""
    while units := [unit for unit in units if _try(machine, unit)]:
        time.sleep(_PAUSE_SECONDS)


def _try(machine: Machine, unit: str) -> bool:
    """Whether it is still awaited."""
    shown = machine.unit_properties(unit, "LoadState", "ActiveState", "What")
    if shown["LoadState"] != "loaded" or shown["ActiveState"] == "active":
        return False
    device = DeclaredMount(shown["What"], "").device
    # An apply may be making the volume, and mounts it itself.
    if not current_lease(machine) and (device is None or machine.exists(device)):
        machine.run("systemctl", "start", "--no-block", "--", unit)
    return True
