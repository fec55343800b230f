"""AMD's GPUs as the kernel's compute driver lists them."""

from hostprep.node.system.machine import Machine

KFD = "/sys/class/kfd/kfd"


def amd_gpus(machine: Machine) -> dict[str, str]:
    """Their PCI addresses by their folders in the topology, in the order that ROCm counts them."""
    found = {}
    for node in sorted(machine.names(f"{KFD}/topology/nodes"), key=int):
        folder = f"{KFD}/topology/nodes/{node}"
        told = dict(line.split(" ", 1) for line in machine.lines(f"{folder}/properties"))
        if int(told.get("simd_count", 0)):
            domain, slot = int(told.get("domain", 0)), int(told["location_id"])
            found[folder] = f"{domain:04x}:{slot >> 8:02x}:{slot >> 3 & 31:02x}.0"
    return found
