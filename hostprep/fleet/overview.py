"""What one host's plan may know of the others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from hostprep.config.schema import HostConfig
from hostprep.protocol.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class Overview:
    """Empty for a command on the node itself."""

    configs: Mapping[str, HostConfig] = field(default_factory=dict)  # of the whole inventory
    snapshots: Mapping[str, Snapshot] = field(default_factory=dict)  # of those that answered
    selected: Collection[str] = ()
