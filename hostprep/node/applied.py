"""The configuration and peers of the last apply, readable by anyone.

With them, doctor on the node itself knows what to expect, and a peer that does not answer keeps its place.
"""

from typing import Any, TypedDict, cast

from hostprep.node import paths, store
from hostprep.node.machine import Machine

VERSION = 1


class Peer(TypedDict):
    address: str
    ssh_port: int
    host_key: str | None
    user_key: str | None  # the training user's, for SSH between peers


class Applied(TypedDict):
    run: str
    name: str  # this host's, in the inventory
    config: dict[str, Any]
    peers: dict[str, Peer]
    controllers: list[str]  # the addresses that applies have come from, oldest first


def load(machine: Machine) -> Applied | None:
    return cast("Applied | None", store.load(machine, paths.APPLIED, VERSION))


def save(machine: Machine, applied: dict[str, Any]) -> None:
    store.save(machine, paths.APPLIED, VERSION, applied, mode=0o644)
