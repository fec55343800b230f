"""The small versioned JSON documents that hostprep keeps under its own folder."""

import json
import os
from typing import Any

from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.protocol.formats import parse_versioned


def load(machine: Machine, path: str, version: int) -> dict[str, Any] | None:
    stored = files.read(machine, path)
    if stored is None:
        return None
    document = parse_versioned(stored.data, path, version)
    del document["version"]
    return document


def save(machine: Machine, path: str, version: int, document: dict[str, Any], mode: int = 0o600) -> None:
    make_folder(machine, os.path.dirname(path))
    text = json.dumps({"version": version, **document}, indent=1) + "\n"
    files.write(machine, path, files.File.ours(text.encode(), mode))


def make_folder(machine: Machine, path: str, mode: int = 0o755) -> None:
    if files.folder_access(machine, path) is None:
        make_folder(machine, os.path.dirname(path))
        files.write_folder(machine, path, files.Permissions.ours(mode))
