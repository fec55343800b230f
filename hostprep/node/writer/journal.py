"""The record of every run: a file of JSON lines each, synced before the change that a line announces.

A line is an intention. Whether it was carried out is read from the machine itself, so a crash between the
line and the change needs no repair, and a line that a crash has torn announced nothing.
"""

import json
import os
import time
from dataclasses import asdict
from typing import Any, TypedDict

from hostprep.node.system import files, store
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.changes import Change
from hostprep.protocol.formats import parse_versioned

VERSION = 1
MOST_RUNS = 200
MOST_BYTES = 32 * 2**20


class Entry(TypedDict):
    change: dict[str, Any]  # the fields of a Change, with the prior state that the node found
    was_owned: bool


class JournalRun(TypedDict):
    number: int
    id: str
    command: str
    operator: str
    started: float
    undoes: list[str]
    outcome: str  # "done", "failed", "reverted", or "unfinished" when nothing more was heard
    entries: list[Entry]


def entry(change: Change, was_owned: bool) -> Entry:
    return Entry(change=asdict(change) | {"details": {}}, was_owned=was_owned)


def runs(machine: Machine) -> list[JournalRun]:
    """Oldest first."""
    return [_read(machine, name) for name in _file_names(machine)]


def last_run(machine: Machine) -> JournalRun | None:
    names = _file_names(machine)
    return _read(machine, names[-1]) if names else None


class Journal:
    """Appends to one run's file, which the run's first stage creates and later ones find again."""

    def __init__(self, machine: Machine, run: str, command: str, operator: str, undoes: list[str]) -> None:
        self._machine = machine
        names = _file_names(machine)
        if names and names[-1].endswith(f"_{run}.jsonl"):
            self._path = f"{paths.JOURNAL}/{names[-1]}"
            return
        self._path = f"{paths.JOURNAL}/{_number(names[-1]) + 1 if names else 1:08d}_{run}.jsonl"
        header = {
            "id": run,
            "command": command,
            "operator": operator,
            "started": time.time(),
            "undoes": undoes,
        }
        line = json.dumps({"version": VERSION, **header}) + "\n"
        store.make_folder(machine, paths.JOURNAL, 0o700)
        _prune(machine, names)
        files.write(machine, self._path, files.File.ours(line.encode(), 0o600))

    def announce(self, announced: Entry) -> None:
        self._append(dict(announced))

    def conclude(self, outcome: str) -> None:
        self._append({"outcome": outcome})

    def _append(self, record: dict[str, Any]) -> None:
        # The leading newline closes a line that a crash or a full disk has torn.
        with open(self._machine.path(self._path), "ab") as stream:
            stream.write(f"\n{json.dumps(record)}".encode())
            stream.flush()
            os.fsync(stream.fileno())


def _file_names(machine: Machine) -> list[str]:
    return [name for name in machine.names(paths.JOURNAL) if name.endswith(".jsonl")]


def _number(name: str) -> int:
    return int(name.partition("_")[0])


def _read(machine: Machine, name: str) -> JournalRun:
    path = f"{paths.JOURNAL}/{name}"
    first, *lines = machine.path(path).read_bytes().split(b"\n")
    header = parse_versioned(first, path, VERSION)
    run = JournalRun(
        number=_number(name),
        id=header["id"],
        command=header["command"],
        operator=header["operator"],
        started=header["started"],
        undoes=header["undoes"],
        outcome="unfinished",
        entries=[],
    )
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        run["outcome"] = record.get("outcome", "unfinished")
        if "change" in record:
            run["entries"].append(record)
    return run


def _prune(machine: Machine, names: list[str]) -> None:
    """Make room for one more run. The newest is kept whatever its size."""
    size = 0
    for age, name in enumerate(reversed(names), start=1):
        size += machine.path(f"{paths.JOURNAL}/{name}").stat().st_size
        if age >= MOST_RUNS or (size > MOST_BYTES and age > 1):
            files.remove(machine, f"{paths.JOURNAL}/{name}")
    for name in set(machine.names(paths.JOURNAL)) - set(names):
        if name.endswith(".hostprep~"):
            files.remove(machine, f"{paths.JOURNAL}/{name}")
