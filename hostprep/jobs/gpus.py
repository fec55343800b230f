"""Which GPUs a job gets on a node."""

from hostprep.errors import HostprepError
from hostprep.node.probe.hardware import pci_gpus
from hostprep.node.probe.nvml import nvml
from hostprep.node.snapshot import Snapshot
from hostprep.node.wording import counted


class GpusUnusableError(HostprepError):
    pass


def usable_gpus(snapshot: Snapshot, cuda_visible_devices: str | None) -> list[str]:
    """None means CPU ranks, so a broken driver is an error: quietly training on the CPUs would cost days."""
    named = (name.strip() for name in (cuda_visible_devices or "").split(","))
    chosen = [name for name in named if name not in ("", "-1")]
    if cuda_visible_devices is not None and not chosen:
        return []
    seen = snapshot[nvml]
    present = len(seen["gpus"])
    if not present:
        on_bus = [gpu for gpu in snapshot[pci_gpus] if gpu["driver"] != "vfio-pci"]
        if any(gpu["vendor"] == "nvidia" for gpu in on_bus):
            cause = seen["fault"]["message"] if seen["fault"] else "NVML lists none"
            raise GpusUnusableError(
                f"the GPUs are not usable: {cause}",
                'See `hostprep doctor`. To train on the CPUs, set `env: {CUDA_VISIBLE_DEVICES: ""}`.',
            )
        present = sum(gpu["driver"] == "amdgpu" for gpu in on_bus)
    if absent := [name for name in chosen if present and name.isdecimal() and int(name) >= present]:
        raise GpusUnusableError(
            f"CUDA_VISIBLE_DEVICES names GPU {absent[0]}, and the node has {counted(present, 'GPU')}",
            "They are counted from 0.",
        )
    return (chosen or [str(index) for index in range(present)]) if present else []
