"""Snapshots on disk, and a fleet that is made of them and contacts nobody."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hostprep.config.loading import Settings
from hostprep.config.schema import HostConfig
from hostprep.config.text_stream import TextStream
from hostprep.errors import HostprepError, InputError, NewerFormatError
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory import Inventory, InventoryHost
from hostprep.fleet.invocation import Invocation
from hostprep.fleet.redaction import redacted
from hostprep.protocol.formats import parse_versioned
from hostprep.protocol.snapshot import VERSION, ProbeRequest, Snapshot

_WRITES_THEM = "`hostprep doctor --save DIR` writes snapshots."
_HOST = {"name": str, "position": int, "groups": list, "variables": dict} | dict.fromkeys(
    ("is_local", "uses_password", "has_inventory"), bool
)


def save_snapshots(
    folder: Path, inventory: Inventory, snapshots: dict[str, Snapshot], is_local: bool
) -> None:
    """Each with what the inventory says of its host, so that it can be planned for alone."""
    for position, (name, target) in enumerate(inventory.hosts.items()):
        if name in snapshots:
            host = {
                "name": name,
                "position": position,
                "groups": [group for group, members in inventory.groups.items() if name in members],
                "variables": target.variables,
                "is_local": target.is_local,
                "uses_password": target.uses_password,
                "has_inventory": not is_local,
            }
            document = redacted(snapshots[name].to_json() | {"host": host})
            _write_private(folder / f"{quote(name, safe='')}.json", document)


def _write_private(path: Path, document: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as stream:
            json.dump(document, stream)
    except OSError as error:
        raise HostprepError(f"cannot save {path}: {error.strerror}", "Give --save another folder.") from None


class SavedFleet(Fleet):
    def __init__(self, sources: Sequence[Path], settings: Settings, invocation: Invocation) -> None:
        documents = sorted(
            map(read_snapshot, _files(sources)), key=lambda document: document["host"]["position"]
        )
        self.settings, self.invocation, self.failures = settings, invocation, dict[str, HostFailure]()
        self.connection = Connection(
            [os.devnull] if any(d["host"]["has_inventory"] for d in documents) else []
        )
        self.snapshots, hosts, groups = {}, {}, dict[str, list[str]]()
        for document in documents:
            host, name = document["host"], document["host"]["name"]
            if name in hosts:
                raise InputError(f"two snapshots are of {name}", "Give --from one for each host.")
            config = config_of(document, settings)
            hosts[name] = InventoryHost(config, host["variables"], host["is_local"], host["uses_password"])
            self.snapshots[name] = Snapshot(document["sections"], document["states"])
            for group in host["groups"]:
                groups.setdefault(group, []).append(name)
        self.inventory = Inventory(hosts, list(hosts), groups)

    def probe(self, names: Collection[str], request: Callable[[HostConfig], ProbeRequest]) -> None:
        """What a snapshot lacks shows in the plan as unknown."""


def config_of(document: dict[str, Any], settings: Settings) -> HostConfig:
    host = document["host"]
    return settings.for_host(
        host["variables"], partial("{} in the snapshot of {host}".format, host=host["name"])
    )


def _files(sources: Sequence[Path]) -> Iterator[Path]:
    for source in sources:
        found = sorted(source.glob("*.json")) if source.is_dir() else [source]
        if not found:
            raise InputError(f"{source} holds no snapshot", _WRITES_THEM)
        yield from found


def read_snapshot(path: Path) -> dict[str, Any]:
    text = "".join(TextStream(path).blocks())
    try:
        document = parse_versioned(text.encode(), str(path), VERSION)
    except NewerFormatError as error:
        raise InputError(error.message, error.remedy) from None
    except HostprepError as error:
        raise InputError(error.message, _WRITES_THEM) from None
    has_parts = all(isinstance(document.get(part), dict) for part in ("host", "sections", "states"))
    if not (has_parts and all(isinstance(document["host"].get(name), kind) for name, kind in _HOST.items())):
        raise InputError(f"{path} is not a snapshot", _WRITES_THEM)
    return document
