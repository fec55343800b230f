"""What a folder's files lie on in the end: which disks, which file server, or only memory."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_IN_MEMORY = re.compile(r"tmpfs|ramfs|devtmpfs|z?ram\d+")
_NFS, _SMB = ("nfs", "nfs4"), ("cifs", "smb3")


@dataclass(frozen=True)
class Mount:
    id: str
    point: Path
    device: str  # major:minor, which the bind mounts of one file system share
    fstype: str
    source: str
    options: dict[str, str]


@dataclass(frozen=True)
class Backing:
    mount: Mount
    parts: frozenset[str]  # in words, such as "the disk nvme0n1"
    under_images: frozenset[str]  # the same, of the files behind its loop devices
    is_memory: bool


class Disks:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def backing(self, path: Path) -> Backing | None:
        """Of a path that is yet to be made, too. None where the mount table does not say."""
        with contextlib.suppress(OSError):
            os.stat(f"{path}/.")  # an automount shows in the table only after this
        if (mount := self._mount_of(Path(os.path.realpath(path)))) is None:
            return None
        disks = {disk for device in self._devices(mount) for disk in self._disks_under(device)}
        parts = {f"the disk {disk.name}" for disk in disks}
        images: set[str] = set()
        is_memory = any(map(_IN_MEMORY.fullmatch, (mount.fstype, *(disk.name for disk in disks))))
        for file in filter(None, (_text(disk / "loop/backing_file") for disk in disks)):
            if inner := self._elsewhere(file, mount):
                images |= inner.parts | inner.under_images
                is_memory |= inner.is_memory
        if mount.fstype == "zfs":
            parts.add(f"the pool {mount.source.partition('/')[0]}")
        folder = mount.options.get("upperdir")
        if mount.fstype in (*_NFS, *_SMB):
            host, _, export = mount.source.partition(":/")
            address = mount.options.get("addr") or host.strip("/").partition("/")[0]
            # On a loopback address, a tunnel to any server may listen.
            is_tunnel = address == "127.0.0.1" and mount.options.get("port", "0") not in ("0", "2049")
            if not is_tunnel:
                parts.add(f"the file server {address}")
            is_own = not is_tunnel and address in (mount.options.get("clientaddr"), "127.0.0.1", "::1")
            folder = f"/{export}" if is_own and mount.fstype in _NFS else None
        if folder and (inner := self._elsewhere(folder, mount)):
            parts |= inner.parts
        return Backing(mount, frozenset(parts), frozenset(images), is_memory)

    def absent_volume(self, path: Path) -> Path | None:
        """The mount point above the path that is configured, and has nothing on it."""
        with contextlib.suppress(OSError):
            os.stat(f"{path}/.")
        lines = (line.split() for line in _text(self._root / "etc/fstab").splitlines())
        points = [_unescaped(words[1]) for words in lines if len(words) > 1 and not words[0].startswith("#")]
        for unit in self._root.glob("etc/systemd/system/*.mount"):
            points += re.findall(r"(?m)^Where=(.*\S)", _text(unit))
        mounted = {mount.point for mount in self._mounts() if mount.fstype != "autofs"}
        real = Path(os.path.realpath(path))
        # From the path upwards, so that no other mount is touched: its server may be dead.
        for above in (real, *real.parents):
            if above in mounted:
                break
            if above in map(Path, points):
                return above if mounted and above != above.parent else None
        return None

    def _elsewhere(self, path: str, asker: Mount) -> Backing | None:
        """In a container, the path is one of the host's."""
        mount = self._mount_of(Path(os.path.realpath(path))) if os.path.exists(path) else None
        return self.backing(Path(path)) if mount and mount.device != asker.device else None

    def _mount_of(self, real: Path) -> Mount | None:
        above = [mount for mount in self._mounts() if real.is_relative_to(mount.point)]
        # The table also lists mounts that a later one hides, so the kernel's own answer comes first.
        with contextlib.suppress(OSError):
            descriptor = os.open(next(filter(os.path.exists, (real, *real.parents))), os.O_PATH)
            told = re.findall(r"mnt_id:\s*(\d+)", _text(self._root / f"proc/self/fdinfo/{descriptor}"))
            os.close(descriptor)
            above = [mount for mount in above if mount.id in told] or above
        return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)

    def _mounts(self) -> list[Mount]:
        table = []
        for line in _text(self._root / "proc/self/mountinfo").split("\n"):
            ours, _, theirs = (part.split(" ") for part in line.partition(" - "))
            if len(theirs) > 2:
                options = dict(_unescaped(option).partition("=")[::2] for option in theirs[2].split(","))
                point = Path(_unescaped(ours[4]))
                table.append(Mount(ours[0], point, ours[2], theirs[0], _unescaped(theirs[1]), options))
        return table

    def _devices(self, mount: Mount) -> list[Path]:
        """btrfs and FUSE have device numbers of their own."""
        if (numbered := self._root / "sys/dev/block" / mount.device).exists():
            return [numbered]
        if not mount.source.startswith("/dev/"):
            return []
        name = (self._root / mount.source.lstrip("/")).resolve().name
        pooled = [
            at for one in self._root.glob(f"sys/fs/btrfs/*/devices/{name}") for at in one.parent.iterdir()
        ]
        return pooled or [at for at in [self._root / "sys/class/block" / name] if at.exists()]

    def _disks_under(self, device: Path) -> set[Path]:
        device = device.resolve()
        if (device / "partition").exists():
            return self._disks_under(device.parent)
        return {disk for lower in device.glob("slaves/*") for disk in self._disks_under(lower)} or {device}


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
