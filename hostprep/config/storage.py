"""The `storage` section of hostprep.yaml."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from hostprep.config.values import (
    NodePath,
    NoneAsEmpty,
    OffAsNone,
    OneOrMany,
    Section,
    Size,
    Switchable,
    Word,
    as_boolean,
    matching,
)

_SYSTEM_FOLDERS = ("/", "/home", "/media", "/opt", "/root", "/tmp", "/var", "/var/lib", "/var/log")
_SYSTEM_TREES = ("bin", "boot", "dev", "etc", "lib", "proc", "run", "sbin", "sys", "usr", "var/lib/hostprep")


def _read_ahead(size: int) -> int:
    if size < 4096 or size % 4096:
        raise ValueError(f"{size} bytes is not a multiple of 4 KiB; write it with a unit, like 2MiB")
    return size


def _plain(text: str) -> str:
    # fstab is split at any kind of space, and a unit's line goes on after a backslash.
    if not text.isprintable() or "\\" in text:
        raise ValueError(f"{text!r} has a backslash, or a character that cannot be printed")
    return text


def _mount_point(path: str) -> str:
    if path in _SYSTEM_FOLDERS or any(f"{path}/".startswith(f"/{tree}/") for tree in _SYSTEM_TREES):
        raise ValueError(f"{path} belongs to the system; choose a folder of its own, such as /data")
    return path


def _some(disks: list[str]) -> list[str]:
    # A list that a template has left empty must not stand for every disk.
    if not disks:
        raise ValueError("the list is empty; leave `disks` out to use every empty NVMe disk")
    return list(dict.fromkeys(disks))


def _as_scratch(value: object) -> object:
    switch = as_boolean(value)
    if switch is None:
        return {"mount": value} if isinstance(value, str) else value
    return {} if switch else None


def spelled_out(storage: object, is_base: bool) -> object:
    """With its short forms as mappings, so that an inventory variable changes only the keys that it names."""
    if not isinstance(storage, dict):
        return storage
    whole = storage | {"scratch": _as_scratch(storage["scratch"])} if "scratch" in storage else dict(storage)
    for name in ("scratch", "shared"):
        if is_base and (whole.get(name) is None or as_boolean(whole[name]) is False):
            whole.pop(name, None)
        elif as_boolean(whole.get(name)):
            whole[name] = {}
    return whole


MountPoint = Annotated[NodePath, AfterValidator(_plain), AfterValidator(_mount_point)]
MountOptions = Annotated[
    list[Literal["noatime", "ro"]],
    OneOrMany,
    BeforeValidator(lambda v: [word.strip() for word in v.split(",")] if isinstance(v, str) else v),
    AfterValidator(lambda options: sorted(set(options))),
]
Export = Annotated[
    Word,
    matching(r"(\w[\w.-]*|\[[0-9A-Fa-f:.]+\]):/.*", "an NFS export such as filer:/export"),
    AfterValidator(_plain),
]


class Scratch(Section):
    mount: MountPoint = "/data"
    """Where the volume is mounted."""
    disks: Annotated[list[Word], OneOrMany, AfterValidator(_some)] = []
    """Whole disks, by serial number or by a path under `/dev`. Default: every empty NVMe disk."""
    filesystem: Literal["xfs", "ext4"] = "xfs"
    """The file system that a new volume gets."""


class Shared(Section):
    mount: MountPoint = "/shared"
    """Where every node has the folder."""
    server: Word | None = None
    """The inventory host that exports it to its peers over NFS 4."""
    source: Export | None = None
    """An existing export to mount instead, such as `filer:/export`."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.server is None) == (self.source is None):
            raise ValueError("give either `server`, an inventory host, or `source`, an existing export")
        return self


class Storage(Switchable):
    scheduler: Annotated[Literal["none", "mq-deadline", "kyber", "bfq"] | None, OffAsNone] = "none"
    """The I/O scheduler of NVMe disks."""
    read_ahead: Annotated[Annotated[Size, AfterValidator(_read_ahead)] | None, OffAsNone] = 2 * 2**20
    """The least read-ahead of NVMe disks, and of RAID and LVM on them. A larger one stays."""
    trim: bool = True
    """Run `fstrim.timer`."""
    mounts: Annotated[dict[NodePath, MountOptions], NoneAsEmpty] = {}
    """`noatime` or `ro` for file systems in fstab, such as `{/data: noatime}`."""
    scratch: Annotated[Scratch | None, BeforeValidator(_as_scratch)] = None
    """Makes the empty NVMe disks [one volume](storage.md). Formatting also takes `apply --format`."""
    shared: Annotated[Shared | None, OffAsNone] = None
    """A folder that [all nodes share](storage.md#a-shared-folder)."""

    @model_validator(mode="after")
    def _mounts_fit_together(self) -> Self:
        if self.scratch and self.shared and f"{self.scratch.mount}/".startswith(f"{self.shared.mount}/"):
            raise ValueError(f"scratch cannot be mounted at or under the shared folder {self.shared.mount}")
        for point in self.volumes:
            if "ro" in self.mounts.get(point, ()):
                raise ValueError(f"{point} cannot be read-only in `mounts`, since jobs write there")
        return self

    @property
    def volumes(self) -> list[str]:
        """The points at which hostprep mounts something."""
        return [each.mount for each in (self.scratch, self.shared) if each and self.enabled]
