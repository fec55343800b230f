"""The hardware that `model fit` finds on an inventory's hosts, or on this machine."""

import os
from typing import TYPE_CHECKING

from hostprep.errors import HostprepError, UnreachableError
from hostprep.jobs.gpus import NodeGpus, hardware_of, this_machine
from hostprep.models.hardware import Hardware
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.wording import some_of

if TYPE_CHECKING:
    from hostprep.fleet.fleet import Fleet


def local_hardware() -> Hardware:
    return _of({"this machine": NodeGpus.of(this_machine(), os.environ.get("CUDA_VISIBLE_DEVICES"))})


def fleet_hardware(fleet: "Fleet") -> Hardware:
    fleet.probe(fleet.selected, lambda _: ProbeRequest())
    for name, failure in fleet.failures.items():
        kind = UnreachableError if failure.unreachable else HostprepError
        raise kind(f"{name}: {failure.message}", f"{failure.remedy} Or leave it out with --limit.".strip())
    nodes = {}
    for name in fleet.selected:
        chosen = fleet.inventory.hosts[name].config.training.env.get("CUDA_VISIBLE_DEVICES")
        try:
            nodes[name] = NodeGpus.of(fleet.snapshots[name], chosen)
        except HostprepError as error:
            raise HostprepError(
                f"{name}: {error.message}", "See `hostprep doctor`, or pass --gpus."
            ) from None
    return _of(nodes)


def _of(nodes: dict[str, NodeGpus]) -> Hardware:
    if without := [name for name, node in nodes.items() if not node.gpus]:
        raise HostprepError(
            f"there is no GPU on {some_of(without)}", "Choose hosts with --limit, or pass --gpus."
        )
    return hardware_of(list(nodes.values()), len(nodes), min(len(node.gpus) for node in nodes.values()))
