"""Every kind of thing that hostprep manages. The names are stored in journals and ledgers."""

from hostprep.node.writer.kinds import (
    devices,
    filesystem,
    firewall,
    kernel_values,
    mount_points,
    mounts,
    observed,
    repository,
    shared_files,
    units,
    volume,
)
from hostprep.node.writer.kinds.base import Kind, Writable

WRITABLE: dict[str, Writable] = {
    "file": filesystem.WholeFile(),
    "directory": filesystem.Directory(),
    "private_key": filesystem.PrivateKey(),
    "block": shared_files.Block(),
    "variable": shared_files.Variable(),
    "sysctl": kernel_values.Sysctl(),
    "sysfs": kernel_values.Sysfs(),
    "fstab": mounts.FstabOptions(),
    "mount": mounts.LiveMount(),
    "volume": volume.ScratchVolume(),
    "fstab_entry": mount_points.FstabEntry(),
    "mounted": mount_points.Mounted(),
    "enablement": units.Enablement(),
    "unit": units.Running(),
    "firewall_rule": firewall.FirewallRule(),
    "firewall": firewall.FirewallKind(),
    "repository": repository.RepositoryKind(),
    "gpu_setting": devices.GpuSetting(),
    "membership": devices.Membership(),
}

KINDS: dict[str, Kind] = {
    **WRITABLE,
    "package": observed.Package(),
    "user": observed.User(),
    "upload": observed.Upload(),
    "environment": observed.EnvironmentKind(),
    "interpreter": observed.Interpreter(),
    "secrets": observed.Secrets(),
    "peer_key": observed.PeerKey(),
}
