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
    shared,
    ssh,
    stack,
    storage,
    system,
)
from hostprep.node.system.deadline import NO_ANSWER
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
    shared,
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
        if hang := _hang_under(sections, kind, pattern):
            states[key(kind, pattern)] = hang
        elif kind in KINDS:
            states |= _states(machine, kind, pattern)
    return Snapshot(sections, states)


def _hang_under(sections: dict[str, Reading], kind: str, path: str) -> Reading | None:
    """The error of a file system that does not answer, and would take this process with it."""
    if kind not in ("directory", "file", "interpreter"):
        return None
    folders = sections.get("folders", {})
    if kind == "directory" and "error" in folders:
        return folders
    measured = sections.get("space", {}).get("value", {})
    hung = {point: each for point, each in measured.items() if NO_ANSWER in each.get("error", "")}
    found = [each for point, each in hung.items() if f"{path}/".startswith(f"{point}/")]
    found.append(folders.get("value", {}).get(path, {}))
    return next(({"error": each["error"]} for each in found if "error" in each), None)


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
