"""The disks that a provider erases when a machine stops, and the volume that it keeps.

Only the machine itself is read: its mounts, its disks' models and its files.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import Mount, holding

_BLOCK = "/sys/class/block"
# GCP's persistent disks are "nvme_card-pd", and Azure's are "MSFT NVMe Accelerator".
_MODELS = {
    "Amazon EC2 NVMe Instance Storage": "the instance store, which AWS erases when the instance stops",
    "Microsoft NVMe Direct Disk.*": "a local NVMe disk, which Azure erases when the VM is deallocated",
    r"nvme_card\d*|EphemeralDisk": "a local SSD, which GCP erases when the VM stops",
}
_AZURE_LINKS = ("/dev/disk/cloud/azure_resource", "/dev/disk/azure/resource")
_AZURE_RESOURCE = "the resource disk, which Azure erases when the VM is deallocated"
_CONTAINER_VOLUMES = ("/workspace", "/runpod-volume", "/data")
_LAMBDA_VOLUMES = "/lambda/nfs/"


class Ephemeral(TypedDict):
    mounts: dict[str, str]  # by mount point, what erases it
    disks: dict[str, str]  # the same by block device, mounted or not
    volume: str | None  # where the root disk does not last, the mount point that does


def survey(machine: Machine, table: dict[str, Mount]) -> Ephemeral:
    devices = machine.names(_BLOCK) if os.access(machine.path(_BLOCK), os.R_OK) else []
    disks = {name: fate for name in devices if (fate := _fate_of(machine, name))}
    by_number = {machine.text(f"{_BLOCK}/{name}/dev"): fate for name, fate in disks.items()}
    lost = {}
    for point, mount in table.items() if disks else ():
        # btrfs mounts have a device number of their own.
        named = _device_name(machine, mount["source"]) if mount["source"].startswith("/dev/") else ""
        if fate := by_number.get(mount["device"]) or disks.get(named):
            lost[point] = fate
    root, volume = _rented_root(machine, table)
    return Ephemeral(
        mounts=lost | ({"/": root} if root else {}), disks=disks, volume=None if volume in lost else volume
    )


def _device_name(machine: Machine, path: str) -> str:
    return os.path.basename(os.path.realpath(machine.path(path)))


def _fate_of(machine: Machine, name: str) -> str | None:
    if machine.exists(f"{_BLOCK}/{name}/partition"):
        return _fate_of(machine, machine.path(f"{_BLOCK}/{name}").resolve().parent.name)
    if any(os.path.islink(machine.path(at)) and _device_name(machine, at) == name for at in _AZURE_LINKS):
        return _AZURE_RESOURCE
    # A disk that is being removed does not answer, and must not cost the others.
    with suppress(OSError):
        if model := machine.text(f"{_BLOCK}/{name}/device/model"):
            return next((fate for pattern, fate in _MODELS.items() if re.fullmatch(pattern, model)), None)
        fates = [_fate_of(machine, lower) for lower in machine.names(f"{_BLOCK}/{name}/slaves")]
        is_mirrored = machine.text(f"{_BLOCK}/{name}/md/level") == "raid1"
        return None if is_mirrored and None in fates else next(filter(None, fates), None)
    return None


def is_runpod_volume(mount: Mount) -> bool:
    return mount["source"].startswith("mfs#") and ".runpod.net:" in mount["source"]


def _rented_root(machine: Machine, table: dict[str, Mount]) -> tuple[str | None, str | None]:
    """What erases the root file system, and the volume that outlasts it."""
    writable = {point: mount for point, mount in table.items() if "ro" not in mount["options"]}
    if shares := sorted(point for point in writable if point.startswith(_LAMBDA_VOLUMES)):
        return "the root disk, which Lambda erases when the instance is terminated", shares[0]
    if "/" not in table or "overlay" not in table["/"]["fstype"]:
        return None, None
    runpods = [point for point, mount in writable.items() if is_runpod_volume(mount)]
    usual = [at for at in _CONTAINER_VOLUMES if at in writable and writable[at]["fstype"] != "tmpfs"]
    volume = next(iter(runpods + usual), None)
    # The variables reach a web terminal, and the files a login over SSH.
    if runpods or "RUNPOD_POD_ID" in os.environ or machine.exists("/etc/rp_environment"):
        return "the container's disk, which RunPod erases when the pod stops", volume
    if "VAST_CONTAINERLABEL" in os.environ or machine.exists("/root/.vast_containerlabel"):
        return "the container's disk, which Vast erases when the instance is recycled or destroyed", volume
    if volume == "/workspace":
        return "the container's disk, which is erased with the container", volume
    return None, None


@dataclass(frozen=True)
class Lifetimes:
    """Answers for paths whose symbolic links are resolved."""

    table: dict[str, Mount]
    found: Ephemeral

    def loss_of(self, path: str) -> str | None:
        mount = holding(self.table, path)
        return self.found["mounts"].get(mount["path"]) if mount else None

    def job_loss(self, output_dir: str, copy_to: str | None) -> str | None:
        """What would erase a job's checkpoints together with their copies."""
        mount = holding(self.table, copy_to) if copy_to and copy_to.startswith("/") else None
        is_erased = mount is not None and (mount["fstype"] == "tmpfs" or self.loss_of(mount["path"]))
        return self.loss_of(output_dir) if copy_to is None or is_erased else None

    @property
    def job_remedy(self) -> str:
        if volume := self.found["volume"]:
            return f"In the job file, set output_dir or checkpoints.copy_to to a folder under {volume}."
        return "In the job file, set checkpoints.copy_to to a bucket, or to a folder on a disk that lasts."
