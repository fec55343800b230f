"""Takes the snapshot. One reading that fails costs that reading and nothing else."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from hostprep.errors import UnsupportedError
from hostprep.node.probe import (
    amd_health,
    apt_sources,
    boot_units,
    capacity,
    conflicts,
    gpu_health,
    hardware,
    host_health,
    interconnect,
    kernel_events,
    kernels,
    network,
    nvml,
    processes,
    records,
    routes,
    scratch,
    security_fixes,
    ssh,
    stack,
    storage,
    system,
)
from hostprep.node.system.machine import Machine, error_record
from hostprep.node.writer.kinds import KINDS
from hostprep.protocol.changes import key, split_key
from hostprep.protocol.snapshot import ProbeRequest, Reading, Snapshot, SnapshotSection


def _sections_of(*modules: ModuleType) -> list[SnapshotSection[Any]]:
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, SnapshotSection) and value.read.__module__ == module.__name__
    ]


SECTIONS = _sections_of(
    system,
    hardware,
    nvml,
    capacity,
    processes,
    kernels,
    apt_sources,
    storage,
    scratch,
    network,
    routes,
    boot_units,
    ssh,
    conflicts,
    records,
)
HEALTH = _sections_of(gpu_health, amd_health, interconnect, stack, host_health, kernel_events, security_fixes)


def take_snapshot(
    machine: Machine, request: ProbeRequest, wanted: Sequence[SnapshotSection[Any]] | None = None
) -> Snapshot:
    if wanted is None:
        wanted = SECTIONS + HEALTH if request.health else SECTIONS
    sections = {section.name: _reading(partial(section.read, machine, request)) for section in wanted}
    keys = [*request.keys, *sections.get("ledger", {}).get("value", {}).get("owned", ())]
    for run in sections.get("journal", {}).get("value", ()):
        keys += [key(entry["change"]["kind"], entry["change"]["name"]) for entry in run["entries"]]

    states: dict[str, Reading] = {}
    for kind, pattern in map(split_key, dict.fromkeys(keys)):
        if kind == "directory" and "error" in sections.get("folders", {}):
            # Their file system hangs, and would take this process with it.
            states[key(kind, pattern)] = sections["folders"]
        elif kind in KINDS:
            states |= _states(machine, kind, pattern)
    return Snapshot(sections, states)


def _states(machine: Machine, kind: str, pattern: str) -> dict[str, Reading]:
    names = _reading(partial(KINDS[kind].expand, machine, pattern))
    if "value" not in names:
        return {key(kind, pattern): names}
    listing = {key(kind, "*"): {"value": None}} if pattern == "*" else {}
    return listing | {key(kind, n): _reading(partial(KINDS[kind].read, machine, n)) for n in names["value"]}


def _reading(read: Callable[[], object]) -> Reading:
    try:
        return {"value": read()}
    except UnsupportedError as error:
        return {"unsupported": error.message}
    except Exception as error:
        return error_record(error)
